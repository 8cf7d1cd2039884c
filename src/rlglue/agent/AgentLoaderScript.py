"""`python -m rlglue.agent.AgentLoaderScript Name` runs the class Name of Name.py."""

from rlglue.agent.AgentLoader import loadAgentLikeScript


def main() -> None:
    loadAgentLikeScript()


if __name__ == "__main__":
    main()
