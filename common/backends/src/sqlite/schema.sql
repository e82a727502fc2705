-- A row for each append. Rows only ever go at the end, so a transaction dirties few pages however many logs it touches.
CREATE TABLE bodies (id INTEGER PRIMARY KEY, entries BLOB NOT NULL) STRICT;

-- `length` is the number of entries in the log after `body` was appended.
CREATE TABLE logs (log BLOB, length INTEGER, body INTEGER NOT NULL, PRIMARY KEY (log, length)) STRICT, WITHOUT ROWID;

CREATE TABLE cells (key TEXT PRIMARY KEY, value BLOB NOT NULL) STRICT;

CREATE TABLE members (set_name TEXT, member BLOB, PRIMARY KEY (set_name, member)) STRICT, WITHOUT ROWID;

CREATE TABLE counters (
    group_name TEXT, name TEXT, value INTEGER NOT NULL, PRIMARY KEY (group_name, name)
) STRICT, WITHOUT ROWID;

CREATE TABLE charges (
    meter TEXT, tag BLOB, amount INTEGER NOT NULL, ends INTEGER NOT NULL, PRIMARY KEY (meter, tag)
) STRICT, WITHOUT ROWID;
CREATE INDEX charges_by_meter ON charges (meter, ends);
CREATE INDEX charges_by_end ON charges (ends);

-- The sum of each meter's charges, so that a reading need not add them up.
CREATE TABLE windows (meter TEXT PRIMARY KEY, total INTEGER NOT NULL) STRICT, WITHOUT ROWID;

CREATE TRIGGER charged AFTER INSERT ON charges BEGIN
    INSERT INTO windows VALUES (new.meter, new.amount)
        ON CONFLICT DO UPDATE SET total = CAST(total + new.amount AS INTEGER);
END;

CREATE TRIGGER discharged AFTER DELETE ON charges BEGIN
    UPDATE windows SET total = CAST(total - old.amount AS INTEGER) WHERE meter = old.meter;
    DELETE FROM windows WHERE meter = old.meter AND NOT EXISTS (SELECT 1 FROM charges WHERE meter = old.meter);
END;

-- Trimming sets `notes` of the last row to NULL and keeps the row, so that cursors are never reused.
CREATE TABLE feed (cursor INTEGER PRIMARY KEY, notes BLOB) STRICT;
