"""The settings of the commands that play and analyse: eval, watch, record, plot and report."""

from typing import Annotated, Literal

from glueq.agent.config import ComputeSettings
from glueq.common.settings import Settings, about, names_in
from glueq.config.options import OPTIONS, options_of, pick
from glueq.environment.settings import AtariSettings

NETWORK_HELP = "a network file, a run folder (its best), or pong (the one that comes with glueq)"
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

    episodes: Annotated[int, about("whole episodes to play; 30 by default", ge=1, le=10**7)] = 30
    json: Annotated[bool, about("print one JSON object")] = False


class WatchSettings(Settings, frozen=True):
    """Watching"""

    out: Annotated[str, about("write this .mp4 or .gif in place of opening a window")] = ""
    episodes: Annotated[int, about("episodes to show; in a file, one by default", ge=1)] | None = (
        None
    )
    seconds: Annotated[float, about("how long to go on", gt=0, le=10**6)] | None = None
    skip_steps: Annotated[int, about("steps to play before showing anything", ge=0)] = 0
    fps: (
        Annotated[
            float,
            about(
                "steps shown in a second; by default Atari's speed, 5 for grids, else 30",
                ge=0.1,
                le=1000,
            ),
        ]
        | None
    ) = None
    height: Annotated[int, about("in pixels; 420 by default", ge=100, le=2160)] = 420
    q_values: Annotated[bool, about("false shows the game alone")] = True


class ComparisonSettings(Settings, frozen=True):
    """Arms and baselines"""

    label: Annotated[list[str], about("repeated: a name for each RUN, or ARM=LABEL")] = []
    baselines: Annotated[
        str, about("published methods to show where they match: auto, all, none, or a list")
    ] = "auto"
    at_frames: (
        Annotated[int, about("compare scores here, not where the shortest run ends", ge=1)] | None
    ) = None
    statistics: Annotated[
        str, about("for figures, a list from iqm, median, mean, optimality_gap, iqm_of_game_means")
    ] = ""
    steps_per_epoch: (
        Annotated[int, about("of deep_q_rl's runs, whose logs count only epochs", ge=1)] | None
    ) = None


class CurveSettings(Settings, frozen=True):
    """Learning curves"""

    curves: Annotated[
        str,
        about(
            "a list from score, loss, q (these by default), training-score, length, epsilon, "
            "capped_episodes and any other logged metric"
        ),
    ] = ""
    against: Annotated[Literal["steps", "frames", "time", "epochs"], about("the x axis")] = "steps"
    smooth: Annotated[int, about("points in a moving average of each run", ge=1, le=1000)] = 1
    band: Annotated[
        Literal["range", "std", "stderr", "ci", "seeds", "none"],
        about(
            "what to show around the mean of the seeds; range by default. "
            "ci is Student's 95 percent interval, and seeds a thin line for each"
        ),
    ] = "range"
    columns: Annotated[int, about("panels in a row", ge=1, le=40)] | None = None


class FigureSettings(Settings, frozen=True):
    """Size and type"""

    width: Annotated[float, about("of the figure, in inches", ge=1, le=100)] | None = None
    height: Annotated[float, about("likewise", ge=1, le=100)] | None = None
    font: Annotated[str, about("an installed font's name, or serif")] = "DejaVu Sans"
    font_size: Annotated[float, about("in points; 9 by default", ge=3, le=48)] = 9.0
    dpi: Annotated[int, about("of a PNG; 150 by default", ge=30, le=1200)] = 150


class PlotSettings(Settings, frozen=True):
    """Plot"""

    out: Annotated[str, about("a .png, .pdf or .svg; KIND.png by default")] = ""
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
        about("learning curves, statistics across games, or a figure of one network"),
    ] = "curves"
    epoch: Annotated[int, about("the run's network of this epoch, not its best", ge=0)] | None = (
        None
    )
    episodes: Annotated[int, about("episodes that --kind returns plays", ge=1, le=10**5)] | None = (
        None
    )
    load_code: Annotated[bool, about(_LOAD_CODE_HELP)] = False


class ReportSettings(Settings, frozen=True):
    """Report"""

    out: Annotated[str, about("the page; report.html unless --json or --export is given")] = ""
    json: Annotated[bool, about("print the statistics and scores as JSON")] = False
    export: Annotated[str, about("a folder for each table and figure as a file of its own")] = ""
    figure_format: Annotated[
        Literal["pdf", "png", "svg"], about("of exported figures; pdf by default")
    ] = "pdf"
    video_seconds: Annotated[
        float, about("the length of each video; 15 by default, 0 for none", ge=0, le=600)
    ] = 15.0
    load_code: Annotated[bool, about(_LOAD_CODE_HELP)] = False


_OF_RUNS = options_of(ComparisonSettings) | options_of(CurveSettings) | options_of(FigureSettings)
PLOT_OPTIONS = options_of(PlotSettings) | _OF_RUNS | pick(OPTIONS, PLAY_FLAGS)
REPORT_OPTIONS = options_of(ReportSettings) | _OF_RUNS | pick(OPTIONS, ["rom"])


class RecordSettings(Settings, frozen=True):
    """Recording"""

    out: Annotated[str, about("the file; play.demo by default")] = "play.demo"
    minari: Annotated[str, about("write this Minari data set instead, such as pong/expert-v0")] = ""
    append: Annotated[bool, about("add to that file or data set if it exists")] = False
    episodes: (
        Annotated[int, about("episodes to play; by a network, one by default", ge=1)] | None
    ) = None
    steps: Annotated[int, about("stop after this many, even within an episode", ge=1)] | None = None
    controls: Annotated[str, about("each key's action, as left=0,right=2,none=1")] = ""
    fps: Annotated[float, about("steps in a second at the keyboard", ge=0.1, le=1000)] | None = None
