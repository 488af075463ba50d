"""The tables, and the functions that let an append or a look at a session take one round trip.

Every key begins with `owner`, a hash of the account and user, and no transaction spans two owners, except those that
only share out hints. Names can be longer than an index allows, so `session` is a hash too. All that a host wrote is
`bytea`, which takes any bytes.

Each message is one row, live or archived: an archive is only a range of seqs. Every write to a session first locks its
row in `sessions`, and ends by giving it a new `version`. That and the other three nonces there are random numbers, not
counts, so a process that remembers one is never misled by a database that was restored, or failed over:

    version    changes with every write but those of Phase 2; it is what a write names
    edit       changes with every such write but an append
    shape      changes with every edit that touches messages or archives
    progress   changes with every write of Phase 2

The functions are PL/pgSQL because the server keeps their plans, as it cannot keep a prepared statement's behind a
pooler.
"""

from turnkeep.core.errors import InvalidArgument, PermissionDenied, UnsupportedFormat
from turnkeep.core.store.postgres.database import Database

VERSION = 2  # the format version, which is the same for every kind of store

# The samples of the search index, smallest first. They go by a prime, since the roles in a conversation take turns.
SAMPLED_ONE_IN = (43 * 43, 43)

_OLDEST_SERVER = 15

_TABLES = """
CREATE TABLE turnkeep.format (version integer NOT NULL);

CREATE TABLE turnkeep.users (owner uuid PRIMARY KEY, account bytea NOT NULL, name bytea NOT NULL);

-- No index has a column that an append changes, so an append rewrites the row within its page.
CREATE TABLE turnkeep.sessions (
    owner uuid REFERENCES turnkeep.users ON DELETE CASCADE,
    session uuid,
    version bigint NOT NULL,
    edit bigint NOT NULL,
    shape bigint NOT NULL,
    progress bigint NOT NULL DEFAULT 0,
    head bigint NOT NULL DEFAULT 0,
    archived bigint NOT NULL DEFAULT 0,
    archives bigint NOT NULL DEFAULT 0,
    changed_at float8 NOT NULL,
    active_at float8 NOT NULL,
    carry bigint[] NOT NULL DEFAULT '{}',  -- the archived seqs that are still live
    incarnation text NOT NULL,
    id bytea NOT NULL,
    meta bytea NOT NULL,
    branches bytea[] NOT NULL DEFAULT '{}',
    PRIMARY KEY (owner, session)
) WITH (fillfactor = 70);
CREATE INDEX sessions_by_id ON turnkeep.sessions (owner, substr(id, 1, 256));

-- It has no foreign key, which every append would pay for. Whoever deletes a session deletes these.
CREATE TABLE turnkeep.messages (
    owner uuid,
    session uuid,
    seq bigint,
    version bigint NOT NULL,  -- that the write which stored it gave the session
    has_reasoning boolean NOT NULL,
    data bytea NOT NULL,
    PRIMARY KEY (owner, session, seq)
);

CREATE TABLE turnkeep.archives (
    owner uuid,
    session uuid,
    number bigint,
    first_seq bigint NOT NULL,
    last_seq bigint NOT NULL,
    carried bigint[] NOT NULL,
    has_reasoning boolean NOT NULL,
    started text,  -- the incarnation in which a call to a model began, until the next event
    meta bytea NOT NULL,
    id_hashes bytea NOT NULL,
    failure bytea,
    done bytea,
    overview bytea,
    memories bytea,
    PRIMARY KEY (owner, session, number),
    FOREIGN KEY (owner, session) REFERENCES turnkeep.sessions ON DELETE CASCADE
);

CREATE TABLE turnkeep.outputs (
    owner uuid,
    session uuid,
    id text,
    meta bytea,
    data bytea,
    PRIMARY KEY (owner, session, id),
    FOREIGN KEY (owner, session) REFERENCES turnkeep.sessions ON DELETE CASCADE
);

CREATE TABLE turnkeep.shelf (
    owner uuid,
    session uuid,
    serial bigint,
    data bytea NOT NULL,
    PRIMARY KEY (owner, session, serial),
    FOREIGN KEY (owner, session) REFERENCES turnkeep.sessions ON DELETE CASCADE
);

-- What could not be read in the folder that the session was copied from.
CREATE TABLE turnkeep.set_aside (
    owner uuid,
    session uuid,
    number bigint,
    data bytea NOT NULL,
    PRIMARY KEY (owner, session, number),
    FOREIGN KEY (owner, session) REFERENCES turnkeep.sessions ON DELETE CASCADE
);

CREATE TABLE turnkeep.hints (
    owner uuid,
    session uuid,
    kind text,
    due float8 NOT NULL,
    taker bigint,  -- the process whose recovery is seeing to it,
    taken_until timestamptz NOT NULL DEFAULT '-infinity',  -- and for how long the others leave it alone
    PRIMARY KEY (owner, session, kind),
    FOREIGN KEY (owner, session) REFERENCES turnkeep.sessions ON DELETE CASCADE
);
CREATE INDEX hints_by_time ON turnkeep.hints (due);

CREATE TABLE turnkeep.leases (
    owner uuid,
    session uuid,
    kind text,
    holder bigint NOT NULL,
    until timestamptz NOT NULL,
    PRIMARY KEY (owner, session, kind),
    FOREIGN KEY (owner, session) REFERENCES turnkeep.sessions ON DELETE CASCADE
);

-- Each user's search index. See index_tables.py.
CREATE TABLE turnkeep.indexes (
    owner uuid PRIMARY KEY REFERENCES turnkeep.users ON DELETE CASCADE,
    identity bigint NOT NULL,
    format integer NOT NULL,
    passages bigint NOT NULL DEFAULT 0,
    words bigint NOT NULL DEFAULT 0,
    last_serial bigint NOT NULL DEFAULT 0,
    embedded_through bigint NOT NULL DEFAULT 0,
    model text NOT NULL DEFAULT ''
);

CREATE TABLE turnkeep.cursors (
    owner uuid REFERENCES turnkeep.indexes ON DELETE CASCADE,
    session uuid,
    number bigint NOT NULL,
    data bytea NOT NULL,
    PRIMARY KEY (owner, session),
    UNIQUE (owner, number)
);

CREATE TABLE turnkeep.passages (
    owner uuid REFERENCES turnkeep.indexes ON DELETE CASCADE,
    id bigint,
    serial bigint NOT NULL,
    words bigint[] NOT NULL,
    terms bytea NOT NULL,
    source bytea NOT NULL,
    text bytea NOT NULL,
    PRIMARY KEY (owner, id),
    UNIQUE (owner, serial)
);
ALTER TABLE turnkeep.passages ALTER words SET STORAGE MAIN;
CREATE INDEX passages_by_word ON turnkeep.passages USING gin (words) WITH (gin_pending_list_limit = 256);

CREATE TABLE turnkeep.vectors (
    owner uuid REFERENCES turnkeep.indexes ON DELETE CASCADE,
    id bigint,
    sketch bit varying NOT NULL,
    vector bytea NOT NULL,
    PRIMARY KEY (owner, id)
);
"""

_SAMPLE = "CREATE INDEX ON turnkeep.passages USING gin (words) WITH (fastupdate = off) WHERE mod(serial, {}) = 0;"

# ANALYZE keeps samples of each column in pg_statistic, where they would outlast a redaction or an erasure.
_UNSAMPLED = {
    "users": ("account", "name"),
    "sessions": ("id", "meta", "branches"),
    "messages": ("data",),
    "archives": ("meta", "id_hashes", "failure", "done", "overview", "memories"),
    "outputs": ("meta", "data"),
    "shelf": ("data",),
    "set_aside": ("data",),
    "cursors": ("data",),
    "passages": ("words", "terms", "source", "text"),
    "vectors": ("sketch", "vector"),
}

# The version check, which every write of a SessionStore passes. It leaves the session's row locked, and sees
# to it that the write is durable when it is answered, whatever the server's default.
IS_CURRENT = """
CREATE OR REPLACE FUNCTION turnkeep.is_current(_owner uuid, _session uuid, _planned_on bigint, _holder bigint)
RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    _version bigint;
BEGIN
    IF current_setting('synchronous_commit') = 'off' THEN
        PERFORM set_config('synchronous_commit', 'on', true);
    END IF;
    SELECT version INTO _version FROM turnkeep.sessions WHERE owner = _owner AND session = _session FOR NO KEY UPDATE;
    RETURN FOUND AND _version = _planned_on AND NOT EXISTS (
        SELECT FROM turnkeep.leases WHERE owner = _owner AND session = _session AND kind = 'writing'
        AND holder <> _holder AND until > clock_timestamp()
    );
END $$;
"""

_APPEND = """
CREATE FUNCTION turnkeep.append(
    _owner uuid, _session uuid, _planned_on bigint, _holder bigint, _version bigint, _first_seq bigint, _at float8,
    _messages bytea[], _with_reasoning bigint[], _output_ids text[], _output_metas bytea[], _outputs bytea[]
) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    IF NOT turnkeep.is_current(_owner, _session, _planned_on, _holder) THEN
        RETURN false;
    END IF;
    UPDATE turnkeep.sessions
    SET version = _version, head = _first_seq + cardinality(_messages) - 1, changed_at = _at, active_at = _at
    WHERE owner = _owner AND session = _session;
    INSERT INTO turnkeep.messages
    SELECT _owner, _session, _first_seq + n - 1, _version, coalesce(_first_seq + n - 1 = ANY(_with_reasoning), false), m
    FROM unnest(_messages) WITH ORDINALITY AS given (m, n);
    IF _output_ids IS NOT NULL THEN
        INSERT INTO turnkeep.outputs SELECT _owner, _session, * FROM unnest(_output_ids, _output_metas, _outputs)
        ON CONFLICT (owner, session, id) DO UPDATE SET meta = excluded.meta, data = excluded.data;
    END IF;
    RETURN true;
END $$ SET plan_cache_mode = force_generic_plan SET enable_seqscan = off;
"""

# session.py says what this gives, and when. Being STABLE, it sees the database as of one moment.
_CATCH_UP = """
CREATE FUNCTION turnkeep.catch_up(
    _owner uuid, _session uuid, _version bigint, _edit bigint, _shape bigint, _progress bigint, _head bigint,
    _head_version bigint
) RETURNS TABLE (kind text, numbers bigint[], data bytea, failure bytea, done bytea, overview bytea)
LANGUAGE plpgsql STABLE AS $$
DECLARE
    s turnkeep.sessions;
    is_afresh boolean;
BEGIN
    SELECT * INTO s FROM turnkeep.sessions WHERE owner = _owner AND session = _session;
    IF NOT FOUND THEN
        RETURN;
    ELSIF s.version = _version AND s.progress = _progress THEN
        kind := 'same';
        RETURN NEXT;
        RETURN;
    END IF;
    is_afresh := s.shape <> _shape OR _head_version <> coalesce(
        (SELECT m.version FROM turnkeep.messages m WHERE owner = _owner AND session = _session AND seq = _head), 0);
    kind := CASE WHEN is_afresh THEN 'afresh' ELSE 'onward' END;
    numbers := ARRAY[s.version, s.edit, s.shape, s.progress, s.head, coalesce(
        (SELECT m.version FROM turnkeep.messages m WHERE owner = _owner AND session = _session AND seq = s.head), 0),
        s.archived, s.archives];
    data := CASE WHEN is_afresh OR s.edit <> _edit THEN s.meta END;
    RETURN NEXT;

    IF is_afresh THEN
        _head := s.archived;
        RETURN QUERY SELECT 'message', NULL::bigint[], m.data, NULL::bytea, NULL::bytea, NULL::bytea
        FROM turnkeep.messages m WHERE owner = _owner AND session = _session AND seq = ANY(s.carry) ORDER BY seq;
    END IF;
    RETURN QUERY SELECT 'message', NULL::bigint[], m.data, NULL::bytea, NULL::bytea, NULL::bytea
    FROM turnkeep.messages m WHERE owner = _owner AND session = _session AND seq > _head ORDER BY seq;
    IF is_afresh OR s.progress <> _progress THEN
        RETURN QUERY SELECT 'archive', ARRAY[a.number], a.meta, a.failure, a.done, a.overview
        FROM turnkeep.archives a WHERE owner = _owner AND session = _session AND a.number >= coalesce((
            SELECT b.number FROM turnkeep.archives b WHERE owner = _owner AND session = _session AND b.done IS NOT NULL
            ORDER BY b.number DESC LIMIT 1), 0);
    END IF;
END $$ SET plan_cache_mode = force_generic_plan SET enable_seqscan = off;
"""

_SURVEY = """
SELECT current_setting('server_version_num')::integer / 10000,
    EXISTS (SELECT FROM pg_namespace WHERE nspname = %(schema)s),
    EXISTS (SELECT FROM pg_tables WHERE schemaname = %(schema)s AND tablename = 'format')
"""


def has_tables(database: Database) -> bool:
    return bool(database.run(_SURVEY, {"schema": database.address.schema})[0][2])


def ensure_schema(database: Database) -> None:
    """Makes the tables if they are missing. Of many processes that start at once, one does and the others wait."""
    values = {"schema": database.address.schema}
    [(server, _, is_made)] = database.run(_SURVEY, values)
    if server < _OLDEST_SERVER:
        raise InvalidArgument(f"data: {database.address} is PostgreSQL {server}; use {_OLDEST_SERVER} or later")
    if not is_made:
        with database.transaction(None):
            database.run("SELECT pg_advisory_xact_lock(hashtext('turnkeep'), hashtext(%(schema)s))", values)
            [(_, has_schema, is_made)] = database.run(_SURVEY, values)
            if not has_schema:  # IF NOT EXISTS would need the right to make one, even where it has been made for us
                _make_schema(database)
            if not is_made:
                _make_tables(database)
    check_version(database)


def check_version(database: Database) -> None:
    [(version,)] = database.run("SELECT max(version) FROM turnkeep.format", {})
    if version != VERSION:
        raise UnsupportedFormat(
            f"the store at {database.address} has format {version}, and this turnkeep reads {VERSION}; upgrade turnkeep"
        )


def _make_schema(database: Database) -> None:
    statement = f'CREATE SCHEMA "{database.address.schema}"'
    try:
        database.run(statement)
    except PermissionDenied as error:
        advice = f"To make the store's schema, have the database's owner run: {statement} AUTHORIZATION <this user>"
        raise PermissionDenied(f"{error.message}. {advice}") from None


def _make_tables(database: Database) -> None:
    statements = [_TABLES, IS_CURRENT, _APPEND, _CATCH_UP, f"INSERT INTO turnkeep.format VALUES ({VERSION});"]
    statements += map(_SAMPLE.format, SAMPLED_ONE_IN)
    for table, columns in _UNSAMPLED.items():
        statements += [f"ALTER TABLE turnkeep.{table} ALTER {column} SET STATISTICS 0;" for column in columns]
    statements.append("ALTER INDEX turnkeep.sessions_by_id ALTER 2 SET STATISTICS 0;")
    database.run("\n".join(statements))
