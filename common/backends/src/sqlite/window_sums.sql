-- Replaces the table `windows`, whose 64-bit totals could overflow, in a new store and in one of release 0.1.0.
DROP TRIGGER charged;
DROP TRIGGER discharged;
DROP TABLE windows;

-- The sums of the upper and the lower 32 bits of each meter's charges. Neither can overflow.
CREATE TABLE window_sums (meter TEXT PRIMARY KEY, high INTEGER NOT NULL, low INTEGER NOT NULL) STRICT, WITHOUT ROWID;
INSERT INTO window_sums SELECT meter, sum(amount >> 32), sum(amount & 0xffffffff) FROM charges GROUP BY meter;

CREATE TRIGGER charged AFTER INSERT ON charges BEGIN
    INSERT INTO window_sums VALUES (new.meter, new.amount >> 32, new.amount & 0xffffffff)
        ON CONFLICT DO UPDATE SET high = high + excluded.high, low = low + excluded.low;
END;

CREATE TRIGGER discharged AFTER DELETE ON charges BEGIN
    UPDATE window_sums SET high = high - (old.amount >> 32), low = low - (old.amount & 0xffffffff)
        WHERE meter = old.meter;
    DELETE FROM window_sums WHERE meter = old.meter AND NOT EXISTS (SELECT 1 FROM charges WHERE meter = old.meter);
END;

-- For release 0.1.0, so that it can still open the store.
CREATE VIEW windows AS SELECT meter, CAST(high * 0x100000000 + low AS INTEGER) AS total FROM window_sums;
