"""The table of commands: for each, its entry point, its summary and the settings that it accepts."""

from typing import NamedTuple

from ..options import (
    COMPARE_SETTINGS_GROUPS,
    EVALUATE_SETTINGS_GROUPS,
    AuthSettings,
    ConfirmationOptions,
    DemoOptions,
    IngestOptions,
    InspectOptions,
    OutputOptions,
    PrivacySettings,
    ReplayOptions,
    ResetOptions,
    RetrainingOptions,
    ServeOptions,
    SharedSyncOptions,
    StartOffsetOptions,
    StateCopyOptions,
    StudyOptions,
    ThesisOptions,
    TuneOptions,
    WaitOptions,
    WimeOptions,
)
from ..settings import (
    DeploymentSettings,
    EngineSettings,
    HttpSettings,
    InputSettings,
    KafkaSettings,
    PartitionSettings,
    SettingsGroup,
    SplitSettings,
    TrainingSettings,
)


class CommandSpec(NamedTuple):
    """The declaration of a command. Its module is imported only when it runs."""

    entry_point: str  # `module:function`, relative to this package
    summary: str
    settings_groups: tuple[type[SettingsGroup], ...]
    positional_spec: tuple[str, str] | None = None  # argparse's metavar and nargs for the positional arguments


_LOG_ARGUMENTS = ("LOG", "+")
_CONTROL_MESSAGE_GROUPS = (WaitOptions, KafkaSettings, DeploymentSettings)
COMMANDS = {
    "demo": CommandSpec(
        "demo:run_demo",
        "run the whole pipeline in one process, on simulated people or a log, with a live page",
        (DemoOptions, HttpSettings, AuthSettings, EngineSettings, InputSettings, RetrainingOptions, TrainingSettings),
        ("LOG", "*"),
    ),
    "evaluate": CommandSpec(
        "evaluate:run_evaluate",
        "score every model on a log, testing on each event before learning it",
        EVALUATE_SETTINGS_GROUPS,
        _LOG_ARGUMENTS,
    ),
    "compare": CommandSpec(
        "compare:run_compare",
        "say how much better one file of settings is than another on a log, and where",
        COMPARE_SETTINGS_GROUPS,
        ("LOG A.toml B.toml", "+"),
    ),
    "inspect": CommandSpec(
        "inspect:run_inspect",
        "show how a log is read",
        (InspectOptions, OutputOptions, InputSettings, EngineSettings),
        _LOG_ARGUMENTS,
    ),
    "replay": CommandSpec(
        "replay:run_replay",
        "send a log to the events topic",
        (ReplayOptions, KafkaSettings, PartitionSettings, InputSettings, EngineSettings),
        ("LOG", "*"),
    ),
    "serve": CommandSpec(
        "serve:run_serve",
        "learn from the events topic, or a log, and publish predictions",
        (
            ServeOptions,
            PrivacySettings,
            KafkaSettings,
            PartitionSettings,
            DeploymentSettings,
            HttpSettings,
            AuthSettings,
            EngineSettings,
            InputSettings,
        ),
    ),
    "train": CommandSpec(
        "train:run_train",
        "share counts between partitions, and retrain the neural model; or that once, from a log",
        (
            TrainingSettings,
            KafkaSettings,
            PartitionSettings,
            DeploymentSettings,
            HttpSettings,
            EngineSettings,
            InputSettings,
        ),
        ("LOG", "*"),
    ),
    "ingest": CommandSpec(
        "ingest:run_ingest",
        "map, filter and re-key any JSON topic into the events topic",
        (
            IngestOptions,
            StartOffsetOptions,
            KafkaSettings,
            PartitionSettings,
            HttpSettings,
            InputSettings,
            EngineSettings,
        ),
    ),
    "lookup": CommandSpec(
        "lookup:run_lookup",
        "answer GET /users/ID/next?k=5 from the predictions topic",
        (AuthSettings, HttpSettings, KafkaSettings, DeploymentSettings),
    ),
    "forget": CommandSpec(
        "forget:run_forget",
        "erase the users named here, or one to a line on standard input, and say what goes by when",
        _CONTROL_MESSAGE_GROUPS,
        ("USER", "*"),
    ),
    "items rename": CommandSpec(
        "items:run_items_rename",
        "give an item a new name, with all that was learned of it",
        _CONTROL_MESSAGE_GROUPS,
        ("OLD NEW", "+"),
    ),
    "items withdraw": CommandSpec(
        "items:run_items_withdraw", "stop listing these items", _CONTROL_MESSAGE_GROUPS, ("ITEM", "+")
    ),
    "items restore": CommandSpec(
        "items:run_items_restore", "list these items again", _CONTROL_MESSAGE_GROUPS, ("ITEM", "+")
    ),
    "versions list": CommandSpec(
        "versions:run_versions_list", "list the versions and their scores", (OutputOptions, DeploymentSettings)
    ),
    "versions rollback": CommandSpec(
        "versions:run_versions_rollback",
        "go back to the previous version, or a named one, and pause promotion",
        (DeploymentSettings, KafkaSettings),
        ("VERSION", "*"),
    ),
    "versions resume": CommandSpec(
        "versions:run_versions_resume", "let better versions go live again", (DeploymentSettings,)
    ),
    "study thesis": CommandSpec(
        "study:run_study_thesis",
        "the eleven session models, trained and then frozen, as in the thesis",
        (ThesisOptions, StudyOptions, OutputOptions, SplitSettings, EngineSettings, InputSettings, TrainingSettings),
        _LOG_ARGUMENTS,
    ),
    "study wime": CommandSpec(
        "study:run_study_wime",
        "WIME's learning curve, ablations, size and comparators",
        (WimeOptions, StudyOptions, OutputOptions, EngineSettings, InputSettings),
        _LOG_ARGUMENTS,
    ),
    "tune": CommandSpec(
        "tune:run_tune",
        "search a model's options on the first half of a log, and judge them on the second",
        (TuneOptions, OutputOptions, SplitSettings, EngineSettings, InputSettings, TrainingSettings),
        _LOG_ARGUMENTS,
    ),
    "state list": CommandSpec("state:run_state_list", "list the checkpoints", (OutputOptions, DeploymentSettings)),
    "state build": CommandSpec(
        "state_bootstrap:run_state_build",
        "learn from history, so that serve starts warm",
        (
            StartOffsetOptions,
            PartitionSettings,
            SharedSyncOptions,
            DeploymentSettings,
            KafkaSettings,
            EngineSettings,
            InputSettings,
        ),
        _LOG_ARGUMENTS,
    ),
    "state copy": CommandSpec(
        "state_bootstrap:run_state_copy",
        "start another deployment, --name, from this state, under its own settings",
        (StateCopyOptions, DeploymentSettings, EngineSettings),
    ),
    "state promote": CommandSpec(
        "state_bootstrap:run_state_promote",
        "give main, or --name, the state of the deployment --from, and keep its own to go back to",
        (StateCopyOptions, DeploymentSettings, KafkaSettings),
    ),
    "state repartition": CommandSpec(
        "state:run_state_repartition",
        "raise the topics' partitions, and move each user to their new one",
        (PartitionSettings, ConfirmationOptions, DeploymentSettings, KafkaSettings),
    ),
    "state show": CommandSpec(
        "state:run_state_show", "show what is held about one user", (DeploymentSettings,), ("USER", "+")
    ),
    "state reset": CommandSpec(
        "state:run_state_reset",
        "drop stored state",
        (ResetOptions, ConfirmationOptions, DeploymentSettings, KafkaSettings),
    ),
}
COMMAND_GROUPS = {
    "items": "rename, withdraw and restore items",
    "study": "repeat the two papers' experiments on a log",
    "versions": "list and roll back neural versions",
    "state": "list, build, copy, promote, repartition, examine and reset stored state",
}
