//! Loading many journals in bounded memory.

use super::store::open_store;
use super::{apply_writes, build_append, make_log_id, make_task_id};
use crate::support::backends::{BackendKind, on_both_backends};
use futures_util::future::join_all;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use turno_core::repository::{PAGE_BYTES, Repository};

on_both_backends!(a_read_stops_at_its_byte_limit, concurrent_pages_share_one_budget);

async fn a_read_stops_at_its_byte_limit(backend: BackendKind) {
    let (store, _directory) = open_store(backend).await;
    apply_writes(&*store, (1..=3).map(|number| build_append(number, 0, &["12345", "67890"])).collect()).await;
    let logs = [(make_log_id(1), 0), (make_log_id(9), 0), (make_log_id(2), 1), (make_log_id(3), 0)];
    let all_logs = store.read_logs(&logs).await.unwrap();
    for (max_bytes, expected_count) in [(0, 1), (10, 1), (11, 3), (15, 3), (16, 4), (1000, 4)] {
        assert_eq!(store.read_logs_up_to(&logs, max_bytes).await.unwrap(), all_logs[..expected_count], "{max_bytes}");
    }
    assert!(store.read_logs_up_to(&[], 1).await.unwrap().is_empty());
}

async fn concurrent_pages_share_one_budget(backend: BackendKind) {
    let (store, _directory) = open_store(backend).await;
    let ids = [1, 2, 3, 4].map(make_task_id);
    for id in ids {
        apply_writes(&*store, vec![build_append(u128::from_be_bytes(id.to_bytes()), 0, &[vec![0; PAGE_BYTES / 2]])])
            .await;
    }
    let repository = Repository::open(Arc::from(store), 0).await.unwrap();
    let held_count = AtomicUsize::new(0);
    let load_pages = async || {
        let mut pages = repository.page_tasks(ids);
        let mut held_counts = Vec::new();
        while pages.next_page().await.unwrap().is_some() {
            held_counts.push(held_count.fetch_add(1, Ordering::Relaxed) + 1);
            tokio::time::sleep(std::time::Duration::from_millis(200)).await;
            held_count.fetch_sub(1, Ordering::Relaxed);
        }
        held_counts
    };
    for held_counts in join_all((0..12).map(|_| load_pages())).await {
        assert_eq!(held_counts.len(), 2, "four half pages make two pages");
        assert!(held_counts.iter().all(|count| *count <= 8), "{held_counts:?} pages were held at once");
    }
}
