"""The settings of the commands that play and analyse: eval, watch, record, plot and report."""

from typing import Annotated, Literal

from glueq.agent.config import ComputeSettings
from glueq.common.settings import Settings, about, names_in
from glueq.config.options import OPTIONS, options_of, pick
from glueq.environment.settings import AtariSettings

NETWORK_HELP = (
    "a network file, a run folder (for its best network), or pong, breakout or qbert (for the "
    "networks that come with glueq)"
)
RUN_HELP = "a run folder, a folder of them, or a results.csv"
_LOAD_CODE_HELP = "run the code that a run folder names, in order to play its environment"

PLAY_FLAGS = (
    *("protocol", "seed", "test_epsilon", "test_frame_cap", "quiet"),
    *("test_policy", "softmax_beta"),
    *(
        "env",
        "env_arg",
        "wrapper",
        "waive_wrappers",
        "accept_changed_code",
        "use_kept_code",
        "encoder",
        "network_module",
        "single_instance",
        "glue_port",
        "glue_host",
    ),
    *(name for name in names_in(AtariSettings, ComputeSettings) if name != "learners"),
)


class EvaluationSettings(Settings, frozen=True):
    """Evaluation"""

    episodes: Annotated[
        int, about("the number of complete episodes to play; 30 by default", ge=1, le=10**7)
    ] = 30
    json: Annotated[bool, about("print the results as one JSON object")] = False


class WatchSettings(Settings, frozen=True):
    """Watching"""

    out: Annotated[
        str, about("write the video to this .mp4 or .gif file instead of opening a window")
    ] = ""
    episodes: (
        Annotated[int, about("the number of episodes to show; with --out, one by default", ge=1)]
        | None
    ) = None
    seconds: Annotated[float, about("stop after this many seconds", gt=0, le=10**6)] | None = None
    skip_steps: Annotated[
        int, about("the number of steps to play before anything is shown", ge=0)
    ] = 0
    fps: (
        Annotated[
            float,
            about(
                "the number of steps shown per second; by default Atari's own speed, 5 for grid "
                "worlds, and otherwise 30",
                ge=0.1,
                le=1000,
            ),
        ]
        | None
    ) = None
    height: Annotated[
        int, about("the height of the image in pixels; 420 by default", ge=100, le=2160)
    ] = 420
    q_values: Annotated[
        bool, about("show the Q-values beside the environment; false shows the environment alone")
    ] = True


class ComparisonSettings(Settings, frozen=True):
    """Arms and baselines"""

    label: Annotated[list[str], about("a name for each RUN in turn, or ARM=LABEL; repeatable")] = []
    baselines: Annotated[
        str,
        about(
            "the published results to show where their protocol matches: auto, all, none, or a "
            "list of methods"
        ),
    ] = "auto"
    at_frames: (
        Annotated[
            int,
            about("compare the scores at this frame count, not where the shortest run ends", ge=1),
        ]
        | None
    ) = None
    statistics: Annotated[
        str,
        about(
            "the statistics that figures show: a list from iqm, median, mean, optimality_gap and "
            "iqm_of_game_means"
        ),
    ] = ""
    steps_per_epoch: (
        Annotated[
            int,
            about(
                "the number of steps in an epoch of deep_q_rl's runs, whose logs count only epochs",
                ge=1,
            ),
        ]
        | None
    ) = None


class CurveSettings(Settings, frozen=True):
    """Learning curves"""

    curves: Annotated[
        str,
        about(
            "the curves to draw: a list from score, loss, q (these three by default), "
            "training-score, length, epsilon, capped_episodes and any other logged metric"
        ),
    ] = ""
    against: Annotated[
        Literal["steps", "frames", "time", "epochs"], about("the quantity on the x axis")
    ] = "steps"
    smooth: Annotated[
        int,
        about("smooth each run's curve with a moving average of this many points", ge=1, le=1000),
    ] = 1
    band: Annotated[
        Literal["range", "std", "stderr", "ci", "seeds", "none"],
        about(
            "the band around the mean of the seeds; range by default. ci is Student's 95 percent "
            "interval, and seeds draws a thin line for each seed"
        ),
    ] = "range"
    columns: Annotated[int, about("the number of panels in a row", ge=1, le=40)] | None = None


class FigureSettings(Settings, frozen=True):
    """Size and type"""

    width: Annotated[float, about("the figure's width in inches", ge=1, le=100)] | None = None
    height: Annotated[float, about("the figure's height in inches", ge=1, le=100)] | None = None
    font: Annotated[str, about("an installed font's name, or serif")] = "DejaVu Sans"
    font_size: Annotated[float, about("the font's size in points; 9 by default", ge=3, le=48)] = 9.0
    dpi: Annotated[
        int, about("the resolution of a PNG file in dots per inch; 150 by default", ge=30, le=1200)
    ] = 150


class PlotSettings(Settings, frozen=True):
    """Plot"""

    out: Annotated[str, about("the .png, .pdf or .svg file to write; KIND.png by default")] = ""
    kind: Annotated[
        Literal[
            "curves",
            "aggregates",
            "aggregate-curves",
            "profile",
            "improvement",
            "filters",
            "heat-map",
            "episode",
            "returns",
        ],
        about("what to plot: learning curves, statistics across games, or a figure of one network"),
    ] = "curves"
    epoch: (
        Annotated[
            int, about("use the run's network from this epoch, instead of its best network", ge=0)
        ]
        | None
    ) = None
    episodes: (
        Annotated[int, about("the number of episodes that --kind returns plays", ge=1, le=10**5)]
        | None
    ) = None
    load_code: Annotated[bool, about(_LOAD_CODE_HELP)] = False


class ReportSettings(Settings, frozen=True):
    """Report"""

    out: Annotated[
        str, about("the HTML file to write; report.html unless --json or --export is given")
    ] = ""
    json: Annotated[bool, about("print the statistics and scores as JSON")] = False
    export: Annotated[
        str, about("write each table and figure to a separate file in this folder")
    ] = ""
    figure_format: Annotated[
        Literal["pdf", "png", "svg"], about("the format of the exported figures; pdf by default")
    ] = "pdf"
    video_seconds: Annotated[
        float,
        about(
            "the length of each video in seconds; 15 by default, and 0 makes no videos",
            ge=0,
            le=600,
        ),
    ] = 15.0
    load_code: Annotated[bool, about(_LOAD_CODE_HELP)] = False


_OF_RUNS = options_of(ComparisonSettings) | options_of(CurveSettings) | options_of(FigureSettings)
PLOT_OPTIONS = options_of(PlotSettings) | _OF_RUNS | pick(OPTIONS, PLAY_FLAGS)
REPORT_OPTIONS = options_of(ReportSettings) | _OF_RUNS | pick(OPTIONS, ["rom"])


class RecordSettings(Settings, frozen=True):
    """Recording"""

    out: Annotated[str, about("the file to write; play.demo by default")] = "play.demo"
    minari: Annotated[
        str, about("write a Minari data set of this name instead, such as pong/expert-v0")
    ] = ""
    append: Annotated[bool, about("add to the file or data set if it already exists")] = False
    episodes: (
        Annotated[
            int, about("the number of episodes to play; one by default when a network plays", ge=1)
        ]
        | None
    ) = None
    steps: (
        Annotated[int, about("stop after this many steps, even within an episode", ge=1)] | None
    ) = None
    controls: Annotated[str, about("the action for each key, such as left=0,right=2,none=1")] = ""
    fps: (
        Annotated[
            float,
            about("the number of steps per second when you play at the keyboard", ge=0.1, le=1000),
        ]
        | None
    ) = None
