"""`python -m rlglue.environment.EnvironmentLoaderScript Name` runs the class Name of Name.py."""

from rlglue.environment.EnvironmentLoader import loadEnvironmentLikeScript


def main() -> None:
    loadEnvironmentLikeScript()


if __name__ == "__main__":
    main()
