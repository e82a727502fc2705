//! Ranges and scans of an ordered index.

/// The members of `index` from `start` (inclusive) to `end` (exclusive), in byte order.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct IndexRange {
    pub index: String,
    pub start: Vec<u8>,
    /// `None` means unbounded.
    pub end: Option<Vec<u8>>,
}

impl IndexRange {
    pub fn from_index(index: impl Into<String>) -> Self {
        Self::from_prefix(index, &[])
    }

    pub fn from_prefix(index: impl Into<String>, prefix: &[u8]) -> Self {
        Self { index: index.into(), start: prefix.to_vec(), end: Self::get_prefix_end(prefix) }
    }

    /// Returns the smallest value greater than everything that starts with `prefix`, if there is one.
    pub fn get_prefix_end(prefix: &[u8]) -> Option<Vec<u8>> {
        let last_index = prefix.iter().rposition(|byte| *byte < u8::MAX)?;
        Some([&prefix[..last_index], &[prefix[last_index] + 1]].concat())
    }

    pub fn start_after(self, member: &[u8]) -> Self {
        Self { start: self.start.max([member, &[0]].concat()), ..self }
    }

    pub fn end_before(self, member: &[u8]) -> Self {
        Self { end: Some(self.end.filter(|end| **end < *member).unwrap_or_else(|| member.to_vec())), ..self }
    }

    pub fn scan_first(self, limit: usize) -> RangeScan {
        RangeScan { range: self, limit, is_descending: false }
    }

    pub fn scan_last(self, limit: usize) -> RangeScan {
        RangeScan { range: self, limit, is_descending: true }
    }
}

#[derive(Clone, Debug)]
pub struct RangeScan {
    pub range: IndexRange,
    pub limit: usize,
    pub is_descending: bool,
}
