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
}
