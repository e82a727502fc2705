//! Index scans that the services and the scheduler share.

use bytes::Bytes;
use turno_core::keys;
use turno_core::repository::Repository;
use turno_store::{self as store, IndexRange};
use turno_types::id::TaskId;

/// Merges `ranges` of task ids, and returns up to `max_count` ids that follow `after`.
pub async fn merge_index_scans(
    repository: &Repository,
    ranges: &[IndexRange],
    after: Option<TaskId>,
    max_count: usize,
    is_descending: bool,
) -> store::Result<Vec<TaskId>> {
    let scan = |range: &IndexRange| match (range.clone(), after, is_descending) {
        (range, Some(after), true) => range.end_before(&after.to_bytes()).scan_last(max_count),
        (range, Some(after), false) => range.start_after(&after.to_bytes()).scan_first(max_count),
        (range, None, true) => range.scan_last(max_count),
        (range, None, false) => range.scan_first(max_count),
    };
    let members = repository.store.scan_indexes(&ranges.iter().map(scan).collect::<Vec<_>>()).await?;
    let mut ids: Vec<_> = members.iter().flatten().filter_map(|member| keys::parse_task_id(member)).collect();
    ids.sort_by(|a, b| if is_descending { b.cmp(a) } else { a.cmp(b) });
    ids.dedup();
    ids.truncate(max_count);
    Ok(ids)
}

/// The first member of each group in an index, at a cost that does not grow with the size of the groups.
pub async fn scan_group_heads(
    repository: &Repository,
    index: &str,
    get_group: impl Fn(&[u8]) -> &[u8],
) -> store::Result<Vec<Bytes>> {
    let mut heads = Vec::new();
    let mut next_start = Some(Vec::new());
    while let Some(start) = next_start {
        let mut members =
            repository.scan_index(IndexRange { start, ..IndexRange::from_index(index) }.scan_first(32)).await?;
        next_start =
            members.last().filter(|_| members.len() == 32).and_then(|last| IndexRange::get_prefix_end(get_group(last)));
        members.dedup_by(|later, first| get_group(later) == get_group(first));
        heads.extend(members);
    }
    Ok(heads)
}
