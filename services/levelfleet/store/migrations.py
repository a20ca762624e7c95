"""The job store's tables, and the scripts that take an older store forward."""

# Each script makes the version of its key from the one before. Released scripts never change.
MIGRATIONS = {
    3: """
    CREATE TABLE jobs (
        id TEXT PRIMARY KEY,
        name TEXT NOT NULL,
        kind TEXT NOT NULL,
        env TEXT NOT NULL,
        spec TEXT NOT NULL,
        priority INTEGER NOT NULL,
        needs_gpu INTEGER NOT NULL,
        task_budget INTEGER NOT NULL,
        warnings TEXT NOT NULL,
        state TEXT NOT NULL DEFAULT 'queued',
        cancelling INTEGER NOT NULL DEFAULT 0,
        error TEXT,
        submitted_at REAL NOT NULL,
        started_at REAL,
        finished_at REAL,
        pipeline_id TEXT REFERENCES jobs,
        held INTEGER NOT NULL DEFAULT 0,
        deleted INTEGER NOT NULL DEFAULT 0
    );
    CREATE INDEX jobs_by_state ON jobs (state);
    CREATE INDEX jobs_by_pipeline ON jobs (pipeline_id);
    CREATE TABLE requests (id TEXT PRIMARY KEY, job_id TEXT NOT NULL REFERENCES jobs);
    CREATE TABLE tasks (
        id INTEGER PRIMARY KEY,
        job_id TEXT NOT NULL REFERENCES jobs,
        level INTEGER,
        state TEXT NOT NULL DEFAULT 'queued',
        attempt INTEGER NOT NULL DEFAULT 0,
        failures INTEGER NOT NULL DEFAULT 0,
        not_before REAL NOT NULL DEFAULT 0,
        steps INTEGER NOT NULL DEFAULT 0,
        furthest_steps INTEGER NOT NULL DEFAULT 0,
        checkpoint_steps INTEGER NOT NULL DEFAULT 0,
        has_policy INTEGER NOT NULL DEFAULT 0,
        mean_return REAL,
        solved INTEGER NOT NULL DEFAULT 0,
        greedy_return REAL,
        error TEXT,
        stage TEXT NOT NULL,
        slices INTEGER NOT NULL DEFAULT 0,
        cpu_seconds REAL NOT NULL DEFAULT 0,
        has_solution INTEGER NOT NULL DEFAULT 0,
        best_return REAL,
        robustness REAL,
        reason TEXT,
        plan TEXT,
        policy_steps INTEGER
    );
    CREATE INDEX tasks_by_job ON tasks (job_id, state, stage, slices);
    CREATE TABLE logs (
        number INTEGER PRIMARY KEY,
        job_id TEXT NOT NULL REFERENCES jobs,
        time REAL NOT NULL,
        severity TEXT NOT NULL,
        message TEXT NOT NULL
    );
    CREATE INDEX logs_by_job ON logs (job_id);
    CREATE TABLE facts (name TEXT PRIMARY KEY, value TEXT NOT NULL);
    CREATE INDEX faults ON logs (number) WHERE severity != 'info';
    CREATE TABLE dependencies (
        job_id TEXT NOT NULL REFERENCES jobs,
        source_id TEXT NOT NULL REFERENCES jobs,
        PRIMARY KEY (job_id, source_id)
    );
    CREATE INDEX dependencies_by_source ON dependencies (source_id);
    CREATE TABLE episodes (
        job_id TEXT NOT NULL REFERENCES jobs,
        suite TEXT NOT NULL,
        steps INTEGER NOT NULL,
        expert INTEGER,
        level INTEGER NOT NULL,
        episode INTEGER NOT NULL,
        env_seed INTEGER NOT NULL,
        held_out INTEGER NOT NULL,
        "return" REAL NOT NULL,
        discounted_return REAL NOT NULL,
        length INTEGER NOT NULL,
        completed INTEGER NOT NULL
    );
    CREATE INDEX episodes_by_job ON episodes (job_id);
    """,
    # A comparison reads more of its jobs' files, so those that are unfinished are planned again.
    4: """
    UPDATE tasks SET stage = 'wait', plan = NULL, state = REPLACE(state, 'running', 'queued')
        WHERE stage = 'compare' AND state != 'succeeded';
    UPDATE jobs SET held = 1, state = REPLACE(state, 'running', 'queued')
        WHERE kind = 'compare' AND state != 'succeeded';
    """,
    5: """
    DROP TABLE IF EXISTS attempts;
    ALTER TABLE tasks ADD COLUMN cap TEXT;
    ALTER TABLE episodes ADD COLUMN env TEXT;
    UPDATE episodes SET env = (
        SELECT COALESCE(json_extract(spec, '$.evaluation.suites."' || suite || '".env.id'), env)
        FROM jobs WHERE id = job_id
    );
    UPDATE tasks SET cap = substr(reason, 1, instr(reason, ':') - 1);
    UPDATE tasks SET cap = 'steps' WHERE stage = 'rllib' AND state = 'succeeded' AND cap ISNULL;
    UPDATE tasks SET policy_steps = CAST(substr(json_extract(plan, '$.policy'), -24, 12) AS INTEGER)
        WHERE stage = 'film';
    UPDATE tasks SET plan = REPLACE(plan, ', "manner": {"seed"', ', "settings": {"seed"');
    """,
    6: """
    ALTER TABLE jobs ADD COLUMN tags TEXT NOT NULL DEFAULT '[]';
    ALTER TABLE jobs ADD COLUMN games TEXT NOT NULL DEFAULT '[]';
    ALTER TABLE jobs ADD COLUMN method TEXT;
    UPDATE jobs SET method = json_extract(spec, '$.method'), games = json_array(env)
        WHERE env != '';
    UPDATE jobs SET method = (
        SELECT method FROM jobs AS source
        WHERE source.id = substr(json_extract(jobs.spec, '$.policy'), 1, 11)
    ) || COALESCE('+adapt' || NULLIF(json_extract(spec, '$.adapt'), 0), '')
        WHERE kind IN ('evaluate', 'replays');
    UPDATE jobs SET method = 'random' WHERE json_extract(spec, '$.policy') = 'random';
    ALTER TABLE jobs ADD COLUMN seconds_run REAL NOT NULL DEFAULT 0;
    UPDATE jobs SET seconds_run = (SELECT IFNULL(MAX(time), started_at) - started_at - TOTAL(pause)
        FROM (SELECT time, (message LIKE 'resumed%') * (time - LAG(time) OVER (ORDER BY number))
                  AS pause FROM logs WHERE job_id = jobs.id)
        WHERE time >= started_at) WHERE started_at;
    CREATE INDEX jobs_by_name ON jobs (name);
    CREATE INDEX tasks_of_levels ON tasks (job_id) WHERE level NOTNULL;
    CREATE INDEX requests_by_job ON requests (job_id);

    -- The jobs and uploads that each spec names.
    CREATE TABLE mentions (source TEXT, job_id TEXT, PRIMARY KEY (source, job_id)) WITHOUT ROWID;
    CREATE INDEX mentions_by_job ON mentions (job_id);
    CREATE VIEW in_specs (source, job_id) AS
        SELECT CASE WHEN atom GLOB 'j*' THEN substr(atom, 1, 11) ELSE atom END, jobs.id
        FROM jobs, json_tree(spec)
        WHERE type = 'text' AND (atom GLOB 'upload:*' OR atom GLOB 'j[0-9a-f]?????????*');
    INSERT OR IGNORE INTO mentions SELECT * FROM in_specs;
    CREATE TRIGGER job_added AFTER INSERT ON jobs BEGIN
        INSERT OR IGNORE INTO mentions SELECT * FROM in_specs WHERE job_id = NEW.id;
    END;
    CREATE TRIGGER spec_changed AFTER UPDATE OF spec ON jobs BEGIN
        INSERT OR IGNORE INTO mentions SELECT * FROM in_specs WHERE job_id = NEW.id;
    END;

    -- How a list shows each job that has ended. A script that changes that must empty it.
    CREATE TABLE summaries (job_id TEXT PRIMARY KEY, summary BLOB NOT NULL);
    CREATE TRIGGER job_changed AFTER UPDATE ON jobs BEGIN
        DELETE FROM summaries WHERE job_id = NEW.id;
    END;
    """,
}
