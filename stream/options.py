"""The settings groups that belong to particular commands. `settings` has those that configure the library."""

from typing import Annotated, Literal

from .settings import (
    EngineSettings,
    InputSettings,
    PartitionSettings,
    SettingsGroup,
    TrainingSettings,
    describe_duration_setting,
    describe_setting,
)

ModeOption = Annotated[
    Literal["published", "on-request"],
    describe_setting("on-request asks for a new list just before each event, giving its time and context"),
]


class OutputOptions(SettingsGroup, frozen=True, kw_only=True):
    """Output"""

    json: Annotated[bool, describe_setting("print JSON in place of a table")] = False


class ReportOptions(SettingsGroup, frozen=True, kw_only=True):
    """Report"""

    report: Annotated[str, describe_setting("also write a report that stands by itself", "FILE.html")] = ""


class ScoringOptions(SettingsGroup, frozen=True, kw_only=True):
    """Scoring"""

    mode: ModeOption = "published"


class PrivacySettings(SettingsGroup, frozen=True, kw_only=True):
    """Users"""

    show_users: Annotated[bool, describe_setting("let pages and tables name users")] = False


class EvaluateOptions(SettingsGroup, frozen=True, kw_only=True):
    """Evaluation"""

    ranks: Annotated[str, describe_setting("also write each target's ranks, as CSV or Parquet", "FILE")] = ""
    splits: Annotated[bool, describe_setting("also print MRR by kind of target")] = False


class SharedSyncOptions(SettingsGroup, frozen=True, kw_only=True):
    """Sharing"""

    unshared: Annotated[bool, describe_setting("let partitions share nothing, as with no trainer running")] = False


class InspectOptions(SettingsGroup, frozen=True, kw_only=True):
    """Inspection"""

    write: Annotated[str, describe_setting("save the cleaned log, as CSV, JSON Lines or Parquet", "FILE")] = ""


class ReplayOptions(SettingsGroup, frozen=True, kw_only=True):
    """Replay"""

    speed: Annotated[
        str, describe_setting("a multiple of real time, or max", "N", pattern=r"^(max|\d*\.?\d*[1-9]\d*\.?\d*x?)$")
    ] = "max"
    max_wait: Annotated[float, describe_duration_setting("the longest pause between two events", ge=0)] = 2.0
    simulate: Annotated[bool, describe_setting("send two years of simulated people in place of a log")] = False
    append: Annotated[bool, describe_setting("add to a topic that already holds events")] = False


class ServeOptions(SettingsGroup, frozen=True, kw_only=True):
    """Serving"""

    input: Annotated[
        tuple[str, ...], describe_setting("read this log, or - for standard input, and print predictions", "LOG")
    ] = ()
    advertise: Annotated[str, describe_setting("where other workers reach it", "HOST[:PORT]")] = ""


class DemoOptions(SettingsGroup, frozen=True, kw_only=True):
    """Demo"""

    rate: Annotated[float, describe_setting("events per second", "N", gt=0)] = 1000.0
    people: Annotated[int, describe_setting("how many to simulate", "N", ge=1, le=10_000)] = 24
    days: Annotated[int, describe_setting("for how long", "N", ge=1, le=3650)] = 60
    seed: Annotated[int, describe_setting("of the simulation", "N")] = 0
    exit: Annotated[bool, describe_setting("end after the last event, and not at Ctrl-C")] = False


class RetrainingOptions(SettingsGroup, frozen=True, kw_only=True):
    """Neural models"""

    neural: Annotated[bool, describe_setting("retrain the neural model as the run goes, on the past only")] = False


class IngestOptions(SettingsGroup, frozen=True, kw_only=True):
    """Ingestion

    A Schema Registry's login is NEXTAPP_SCHEMA_REGISTRY_LOGIN, as USER:PASSWORD.
    """

    source: Annotated[str, describe_setting("the topic to read", "TOPIC", flag="from")] = ""
    delay: Annotated[
        float, describe_duration_setting("how long events are held, to put each user's in time order", ge=0)
    ] = 2.0
    schema_registry: Annotated[
        str, describe_setting("read Avro, Protobuf and JSON Schema by this registry; needs the extra `registry`", "URL")
    ] = ""
    schema_registry_cafile: Annotated[
        str, describe_setting("the authority that signed the registry's certificate", "FILE")
    ] = ""
    schema_registry_login: Annotated[str, describe_setting("USER:PASSWORD for the registry", value_format="secret")] = (
        ""
    )

    def __repr__(self) -> str:
        return f"IngestOptions({self.source})"  # Omits the credentials, and the URL, which may contain them.


class StartOffsetOptions(SettingsGroup, frozen=True, kw_only=True):
    """Starting point"""

    start_at: Annotated[
        str, describe_setting("where in the topic to start: beginning (the default), end or a time", "POINT")
    ] = ""


class AuthSettings(SettingsGroup, frozen=True, kw_only=True):
    """Access

    Off loopback, lists are given only if NEXTAPP_TOKEN is set.
    Requests must then send it as `Authorization: Bearer TOKEN`.
    """

    token: Annotated[str, describe_setting("what requests must send", value_format="secret")] = ""


class StateCopyOptions(SettingsGroup, frozen=True, kw_only=True):
    """Source"""

    copy_from: Annotated[
        str, describe_setting("the deployment to take the state of", "NAME", flag="from", pattern=r"^[\w-]+$")
    ] = "main"


class StudyOptions(SettingsGroup, frozen=True, kw_only=True):
    """Study"""

    only: Annotated[tuple[str, ...], describe_setting("run only these experiments", "A,B", value_format="commas")] = ()
    out: Annotated[str, describe_setting("write NAME.json and NAME.html; study-PAPER if not given", "NAME")] = ""


class ThesisOptions(SettingsGroup, frozen=True, kw_only=True):
    """Experiments

    main, markers, positions, long, category, sequence and embeddings.
    """

    neural: Annotated[bool, describe_setting("also run the three neural models and the embeddings")] = False
    split_at: Annotated[
        str, describe_setting("train before this time and test from it on, with no windows", "TIME")
    ] = ""
    categories: Annotated[str, describe_setting("a table with the columns item and category", "FILE")] = ""
    write_categories: Annotated[str, describe_setting("write such a table to fill in, and stop", "FILE.csv")] = ""
    vectors: Annotated[str, describe_setting("write the item embeddings, as CSV or Parquet", "FILE")] = ""


class WimeOptions(SettingsGroup, frozen=True, kw_only=True):
    """Experiments

    daily, ablations, change, category, size and comparators.
    """

    mode: ModeOption = "on-request"
    neural: Annotated[bool, describe_setting("also train the five comparators of the paper's Table 3")] = False
    trials: Annotated[int, describe_setting("the settings that are tried for each of those", "N", ge=1)] = 12


class TuneOptions(SettingsGroup, frozen=True, kw_only=True):
    """Tuning"""

    tuned_model: Annotated[
        str, describe_setting("the model to tune; options given with --set stay fixed", "NAME", flag="model")
    ] = ""
    trials: Annotated[int, describe_setting("how many; a rerun goes on from those that are done", "N", ge=1)] = 100
    sampler: Annotated[Literal["tpe", "random"], describe_setting("how trials are chosen; the thesis used random")] = (
        "tpe"
    )
    protocol: Annotated[Literal["prequential", "thesis"], describe_setting("how trials are scored")] = "prequential"
    mode: ModeOption = "published"
    seed: Annotated[int, describe_setting("of the search", "N", ge=0, lt=2**32)] = 0
    settings_file: Annotated[str, describe_setting("where to write the settings", "FILE.toml", flag="out")] = (
        "tuned.toml"
    )


class ResetOptions(SettingsGroup, frozen=True, kw_only=True):
    """Reset"""

    model: Annotated[str, describe_setting("drop only this model's state", "NAME")] = ""


class WaitOptions(SettingsGroup, frozen=True, kw_only=True):
    """Waiting"""

    wait: Annotated[float, describe_duration_setting("how long to wait for the workers", ge=0)] = 120.0


class ConfirmationOptions(SettingsGroup, frozen=True, kw_only=True):
    """Confirmation"""

    yes: Annotated[bool, describe_setting("don't ask")] = False


EVALUATION_SETTINGS_GROUPS = (
    ScoringOptions,
    PartitionSettings,
    SharedSyncOptions,
    EngineSettings,
    InputSettings,
    RetrainingOptions,
    TrainingSettings,
)
"""The settings groups that can change the metrics of an evaluation."""
EVALUATE_SETTINGS_GROUPS = (EvaluateOptions, OutputOptions, ReportOptions, PrivacySettings, *EVALUATION_SETTINGS_GROUPS)
"""The settings groups that `nextapp evaluate` and the function `evaluate` accept."""
COMPARE_SETTINGS_GROUPS = (OutputOptions, PrivacySettings, *EVALUATION_SETTINGS_GROUPS)
"""The settings groups that `nextapp compare` and the function `compare` accept."""
ALL_SETTINGS_GROUPS = tuple(SettingsGroup.__subclasses__())
"""Every group of this module and of `settings`."""
