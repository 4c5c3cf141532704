"""Declares each library setting once. Flags, `NEXTAPP_*` variables and TOML keys are derived from the declarations."""

import re
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from .wire.times import parse_timezone

MIN_MEMORY_BYTES = 16 * 10**6


def describe_setting(
    description: str, metavar: str = "", *, value_format: str = "", flag: str = "", **limits: Any
) -> Meta:
    """Return the annotation that documents and constrains a setting.

    Parameters
    ----------
    description
        The text in `--help`.
    metavar
        The placeholder for the value in `--help`.
    value_format
        `duration`, `size`, `commas` (a comma-separated list) or `secret` (the setting has no flag).
    flag
        The flag's name, if it is not derived from the field's.
    limits
        Constraints for `msgspec.Meta`, such as `ge` or `pattern`.
    """
    extra = {"metavar": metavar, "value_format": value_format, "flag": flag}
    return Meta(description=description, extra=extra, **limits)


def describe_duration_setting(description: str, **limits: Any) -> Meta:
    """Return the annotation of a setting in seconds, with its `description` and msgspec `limits`."""
    return describe_setting(description, "DURATION", value_format="duration", **limits)


def _describe_column(description: str) -> Meta:
    return describe_setting(description, "NAME", value_format="commas")


class SettingsGroup(msgspec.Struct, frozen=True, kw_only=True):
    """A group of related settings. The first line of a subclass's docstring is its heading in `--help`."""


class EngineSettings(SettingsGroup, frozen=True, kw_only=True):
    """Learning"""

    models: Annotated[
        tuple[str, ...],
        describe_setting("the models to run; the blend, or else the first, is published", "A,B", value_format="commas"),
    ] = ()
    add_models: Annotated[
        tuple[str, ...], describe_setting("models to run besides those", "A,B", value_format="commas")
    ] = ()
    options: Annotated[
        dict[str, dict[str, Any]],
        describe_setting("change a model's option; repeatable", "MODEL.OPTION=VALUE", flag="set"),
    ] = {}
    private: Annotated[bool, describe_setting("let nothing learned from one user shape another's list")] = False
    min_users: Annotated[
        int, describe_setting("the users who must have had an item before it is listed to others", "N", ge=1, le=2)
    ] = 2
    repeats: Annotated[
        Literal["merge", "keep"], describe_setting("what to do with an item that repeats the previous one in a session")
    ] = "merge"
    session_gap: Annotated[float, describe_duration_setting("the idle time that ends a session", ge=0)] = 300.0
    session_start: Annotated[tuple[str, ...], describe_setting("items that open a session; repeatable", "PATTERN")] = ()
    session_end: Annotated[tuple[str, ...], describe_setting("items that close a session; repeatable", "PATTERN")] = ()
    hide: Annotated[
        tuple[str, ...], describe_setting("items to learn from, but never list or score; repeatable", "PATTERN")
    ] = ()
    timezone: Annotated[str, describe_setting("the zone of times that name none; UTC if not given", "ZONE")] = ""
    top: Annotated[int, describe_setting("the items in a published list", "N", ge=1, le=20)] = 10
    window: Annotated[int, describe_setting("the targets that recent metrics cover", "N", ge=1, le=10**7)] = 5000
    memory: Annotated[
        int,
        describe_setting(
            "for active users, from 16MB; by default, half of what there is", "SIZE", value_format="size", ge=0
        ),
    ] = 0
    max_users: Annotated[int, describe_setting("the users that a partition holds on disk", "N", ge=1, le=10**9)] = (
        10_000_000
    )
    max_items: Annotated[int, describe_setting("the items that a partition holds", "N", ge=1, le=10**8)] = 200_000
    user_items: Annotated[int, describe_setting("the distinct items held for one user", "N", ge=1, le=250)] = 240
    max_record_bytes: Annotated[int, describe_setting("larger records are rejected", "N", ge=64, le=2**23)] = 65_536
    max_id_length: Annotated[int, describe_setting("longer users and items are rejected", "N", ge=1, le=4096)] = 256
    max_clock_skew: Annotated[
        float, describe_duration_setting("an event further ahead of its record takes the record's time", ge=0)
    ] = 300.0

    def __post_init__(self) -> None:
        if self.timezone:
            parse_timezone(self.timezone)
        if 0 < self.memory < MIN_MEMORY_BYTES:
            raise ValueError("--memory must be at least 16MB")


class InputSettings(SettingsGroup, frozen=True, kw_only=True):
    """Reading logs

    A column is a name, a dotted path into JSON, or a position from 1. Of several, the first with a value counts.
    With `none`, no column is taken.
    """

    preset: Annotated[
        str, describe_setting("a known layout, such as segment, amplitude, ga4, snowplow or mixpanel; or none", "NAME")
    ] = ""
    user_column: Annotated[tuple[str, ...], _describe_column("who it was")] = ()
    time_column: Annotated[tuple[str, ...], _describe_column("when it was")] = ()
    date_column: Annotated[tuple[str, ...], _describe_column("the date, if it is apart from the time")] = ()
    item_column: Annotated[tuple[str, ...], _describe_column("what was opened")] = ()
    session_column: Annotated[tuple[str, ...], _describe_column("the session's id")] = ()
    duration_column: Annotated[tuple[str, ...], _describe_column("how long it was used, in seconds")] = ()
    lat_column: Annotated[tuple[str, ...], _describe_column("latitude")] = ()
    lon_column: Annotated[tuple[str, ...], _describe_column("longitude")] = ()
    timezone_column: Annotated[tuple[str, ...], _describe_column("the user's time zone")] = ()
    id_column: Annotated[tuple[str, ...], _describe_column("the event's own id, for deduplication")] = ()
    device_column: Annotated[tuple[str, ...], _describe_column("which of the user's devices it was")] = ()
    context: Annotated[
        tuple[str, ...], describe_setting("categorical columns to learn from", "A,B", value_format="commas")
    ] = ()
    where: Annotated[
        tuple[str, ...], describe_setting("keep only such rows; repeat a column for several values", "COLUMN=VALUE")
    ] = ()
    drop: Annotated[tuple[str, ...], describe_setting("leave out these items; repeatable", "PATTERN")] = ()
    signal: Annotated[
        tuple[str, ...],
        describe_setting("such items are signals; {item} in it is the item that one names; repeatable", "PATTERN"),
    ] = ()
    signal_where: Annotated[
        tuple[str, ...], describe_setting("such rows are signals of that name; repeatable", "COLUMN=VALUE")
    ] = ()
    none: Annotated[
        tuple[str, ...], describe_setting("a value that means there is none; repeatable", "COLUMN=VALUE")
    ] = ()
    since: Annotated[str, describe_setting("leave out what came before this", "TIME")] = ""
    until: Annotated[str, describe_setting("leave out what came at or after this", "TIME")] = ""
    day_first: Annotated[bool, describe_setting("01/02/2027 is the first of February")] = False
    month_first: Annotated[bool, describe_setting("01/02/2027 is January the second")] = False
    utc: Annotated[bool, describe_setting("times with no offset are UTC, whatever the user's zone")] = False
    offsets: Annotated[Literal["", "east", "west"], describe_setting("which way a zone given as a number counts")] = ""
    array: Annotated[str, describe_setting("which of a JSON document's arrays holds the events", "PATH")] = ""
    encoding: Annotated[str, describe_setting("the files' encoding", "NAME")] = "utf-8"

    def __post_init__(self) -> None:
        try:
            "".encode(self.encoding)
        except LookupError:
            raise ValueError(f"unknown --encoding {self.encoding}") from None
        if self.day_first and self.month_first:
            raise ValueError("give --day-first or --month-first, not both")
        for pair in (*self.where, *self.none, *self.signal_where):
            if "=" not in pair:
                raise ValueError(f"{pair!r} is not of the form COLUMN=VALUE")


class TrainingSettings(SettingsGroup, frozen=True, kw_only=True):
    """Neural training"""

    train_after: Annotated[
        int, describe_setting("retrain after so many events; sooner while there are few", "N", ge=200)
    ] = 20_000
    train_every: Annotated[float, describe_duration_setting("a running trainer also retrains this often", gt=0)] = (
        3600.0
    )
    train_window: Annotated[int, describe_setting("the latest events to train on", "N", ge=200, le=10**8)] = 200_000
    device: Annotated[str, describe_setting("where torch trains, such as cuda", "NAME")] = "cpu"


class SplitSettings(SettingsGroup, frozen=True, kw_only=True):
    """The thesis' protocol"""

    windows: Annotated[int, describe_setting("equal periods, each split by itself", "N", ge=1, le=100)] = 5
    test_sessions: Annotated[
        int, describe_setting("each user's last sessions to test on, and to validate on", "N", ge=1)
    ] = 1
    min_item_events: Annotated[int, describe_setting("rarer items are left out", "N", ge=1)] = 5
    min_session_length: Annotated[int, describe_setting("shorter sessions are left out", "N", ge=1)] = 2
    long_session: Annotated[int, describe_setting("the length from which a session is long", "N", ge=2)] = 20


class PartitionSettings(SettingsGroup, frozen=True, kw_only=True):
    """Partitions"""

    partitions: Annotated[
        int, describe_setting("the partitions to split users among, and to give a new topic", "N", ge=1, le=4096)
    ] = 1
    partitioner: Annotated[
        Literal["", "murmur2", "crc32"],
        describe_setting("how ids are hashed to partitions; by default as in the topic, or murmur2"),
    ] = ""


class DeploymentSettings(SettingsGroup, frozen=True, kw_only=True):
    """Deployment"""

    name: Annotated[
        str,
        describe_setting(
            "a second deployment, with its own group, output topics and state", "NAME", pattern=r"^[\w-]*$"
        ),
    ] = ""
    state: Annotated[
        str, describe_setting("the state store: a directory or an fsspec URL; ./nextapp-state under Kafka", "URL")
    ] = ""
    disk: Annotated[
        str, describe_setting("a local directory for users' records; by default in the store or the cache", "DIR")
    ] = ""
    snapshot_every: Annotated[float, describe_duration_setting("the time between checkpoints", gt=0, le=1200)] = 300.0
    erase_within: Annotated[
        float, describe_duration_setting("when a forgotten user must be gone from files and topics", ge=8)
    ] = 86400.0
    allow_cuts: Annotated[bool, describe_setting("let a lowered limit truncate stored state")] = False

    @property
    def effective_name(self) -> str:
        """The name of the deployment, which defaults to `main`."""
        return self.name or "main"

    @property
    def checkpoint_interval_seconds(self) -> float:
        """`snapshot_every`, capped so that checkpoints meet the `erase_within` deadline."""
        return min(self.snapshot_every, self.erase_within / 4)

    @property
    def store_url(self) -> str:
        """The URL of the state store, with its default applied."""
        return self.state or "nextapp-state"

    def add_name_suffix(self, name: str) -> str:
        """Return the topic or group `name` of this deployment. That of `main` has no suffix."""
        return name if self.effective_name == "main" else f"{name}-{self.name}"


class KafkaSettings(SettingsGroup, frozen=True, kw_only=True):
    """Kafka"""

    kafka: Annotated[
        tuple[str, ...], describe_setting("the brokers to start from", "HOST:PORT", value_format="commas")
    ] = ()
    events_topic: Annotated[str, describe_setting("where events are", "TOPIC")] = "app-events"
    predictions_topic: Annotated[str, describe_setting("where predictions go", "TOPIC")] = "app-predictions"
    rejected_topic: Annotated[str, describe_setting("where unusable records go", "TOPIC")] = "app-events-rejected"
    group: Annotated[str, describe_setting("the workers' consumer group", "NAME")] = "nextapp"
    client: Annotated[
        Literal["kafka-python", "confluent"], describe_setting("confluent is faster, and needs the extra `fast`")
    ] = "kafka-python"
    session_timeout: Annotated[
        float, describe_duration_setting("how long a silent worker keeps its partitions", ge=1)
    ] = 20.0
    unfenced: Annotated[
        bool, describe_setting("use no transactions: a worker that stalls may then publish stale lists")
    ] = False
    connect_timeout: Annotated[float, describe_duration_setting("how long to try for a first connection", gt=0)] = 10.0
    security_protocol: Annotated[
        Literal["PLAINTEXT", "SSL", "SASL_PLAINTEXT", "SASL_SSL"], describe_setting("how to connect")
    ] = "PLAINTEXT"
    ssl_cafile: Annotated[str, describe_setting("the authority that signed the brokers' certificates", "FILE")] = ""
    ssl_certfile: Annotated[str, describe_setting("this client's certificate", "FILE")] = ""
    ssl_keyfile: Annotated[str, describe_setting("this client's key", "FILE")] = ""
    ssl_password: Annotated[str, describe_setting("the key's password", value_format="secret")] = ""
    sasl_mechanism: Annotated[
        Literal["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512", "OAUTHBEARER", "AWS_MSK_IAM", "GSSAPI"],
        describe_setting("the authentication mechanism"),
    ] = "PLAIN"
    sasl_username: Annotated[str, describe_setting("a user or an OAuth client, with NEXTAPP_SASL_PASSWORD", "NAME")] = (
        ""
    )
    sasl_password: Annotated[
        str, describe_setting("that user's password, or that client's secret", value_format="secret")
    ] = ""
    oauth_url: Annotated[str, describe_setting("the token endpoint", "URL")] = ""
    oauth_scope: Annotated[str, describe_setting("the scope to ask it for", "SCOPE")] = ""
    oauth_extension: Annotated[
        tuple[str, ...], describe_setting("sent to brokers with the token; repeatable", "NAME=VALUE")
    ] = ()
    client_set: Annotated[
        tuple[str, ...],
        describe_setting("a setting of the client's own, such as client.rack; repeatable", "NAME=VALUE"),
    ] = ()

    def __post_init__(self) -> None:
        for broker in self.kafka:
            if not re.fullmatch(r"(\[[\da-fA-F:]+\]|[\w.-]+)(:\d{1,5})?", broker):
                raise ValueError(f"--kafka takes HOST:PORT, not {broker!r}")
        is_sasl = self.security_protocol.startswith("SASL")
        needs_password = self.sasl_mechanism not in ("AWS_MSK_IAM", "GSSAPI")
        if is_sasl and needs_password and not (self.sasl_username and self.sasl_password):
            raise ValueError("SASL needs --sasl-username and NEXTAPP_SASL_PASSWORD")
        if (self.sasl_username or not needs_password) and not is_sasl:
            raise ValueError("logging in needs --security-protocol SASL_SSL or SASL_PLAINTEXT")
        if bool(self.oauth_url) != (self.sasl_mechanism == "OAUTHBEARER"):
            raise ValueError("--sasl-mechanism OAUTHBEARER and --oauth-url go together")
        if not all("=" in pair for pair in (*self.oauth_extension, *self.client_set)):
            raise ValueError("--oauth-extension and --client-set take NAME=VALUE")
        if (self.ssl_cafile or self.ssl_certfile) and not self.security_protocol.endswith("SSL"):
            raise ValueError("certificates need --security-protocol SSL or SASL_SSL")

    def __repr__(self) -> str:
        return f"KafkaSettings({','.join(self.kafka)})"  # Omits the passwords.


class HttpSettings(SettingsGroup, frozen=True, kw_only=True):
    """HTTP"""

    listen: Annotated[
        str, describe_setting("where to answer HTTP; a port alone is on loopback, and 0 is any free one", "[HOST:]PORT")
    ] = ""
