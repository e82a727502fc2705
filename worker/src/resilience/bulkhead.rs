//! Limits how many of a worker's tasks call one tool at once.
//!
//! Two limits apply. Slow tools must leave slots for the others, and a tool with no recent success gets few writes at
//! first, because each write that is sent into an outage needs a manual decision. A task that gets no permit joins the
//! tool's wait queue, from which the scheduler admits as many as the heartbeats report capacity for.

use parking_lot::Mutex;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::Notify;
use tokio::time::{Instant, timeout};

/// A tool that grants no permit for this long is saturated.
const ACQUIRE_TIMEOUT: Duration = Duration::from_secs(1);
/// For this long after that, tasks do not wait on the worker for a permit of the tool.
const SATURATION_TTL: Duration = Duration::from_secs(30);
/// A tool may hold this many permits for each slot that stays free. One slow tool gets 3/4 of the slots, two get 6/7.
const PERMITS_PER_FREE_SLOT: usize = 3;

/// The number of concurrent writes that slow start begins with.
const INITIAL_WINDOW: usize = 8;
/// The factor by which the window grows in each round trip in which it is full.
const WINDOW_GROWTH: usize = 4;
/// Slow start begins again after a tool has been idle for this long.
const WINDOW_IDLE_TIMEOUT: Duration = Duration::from_secs(10);

pub struct Bulkhead {
    slot_count: usize,
    /// With a single tool there is no other to reserve slots for.
    has_multiple_tools: bool,
    partitions: Mutex<BTreeMap<Arc<str>, Partition>>,
    permit_released: Notify,
    /// Notified when the capacity of a saturated tool changes; triggers a heartbeat.
    pub capacity_changed: Notify,
}

/// One tool's share of the bulkhead.
struct Partition {
    permit_count: usize,
    /// The slow-start limit on `permit_count`. `None` for a tool whose calls can be retried.
    window: Option<usize>,
    released_at: Instant,
    saturated_at: Option<Instant>,
    /// Keeps the waiting tasks in order. Only its holder tries to acquire a permit.
    wait_order: Arc<tokio::sync::Mutex<()>>,
}

pub struct BulkheadPermit {
    pub tool: Arc<str>,
    bulkhead: Arc<Bulkhead>,
}

impl Bulkhead {
    pub fn new(slot_count: usize, has_multiple_tools: bool) -> Arc<Self> {
        Arc::new(Self {
            slot_count,
            has_multiple_tools,
            partitions: Mutex::default(),
            permit_released: Notify::new(),
            capacity_changed: Notify::new(),
        })
    }

    /// Returns `None` if the tool is saturated. `uses_slow_start` is set for a tool whose calls cannot be retried.
    pub async fn acquire_permit(self: &Arc<Self>, tool: &Arc<str>, uses_slow_start: bool) -> Option<BulkheadPermit> {
        let (wait_order, is_saturated) = {
            let mut partitions = self.partitions.lock();
            let partition = partitions.entry(tool.clone()).or_insert_with(|| Partition::new(uses_slow_start));
            if partition.permit_count == 0 && partition.released_at.elapsed() >= WINDOW_IDLE_TIMEOUT {
                partition.window = partition.window.map(|window| window.min(INITIAL_WINDOW));
            }
            (partition.wait_order.clone(), partition.is_saturated())
        };
        let wait = async {
            let _first_in_order = wait_order.lock().await;
            loop {
                let released = self.permit_released.notified();
                if let Some(permit) = self.try_acquire_permit(tool) {
                    return permit;
                }
                released.await;
            }
        };
        let permit = match is_saturated {
            true => self.try_acquire_permit(tool),
            false => timeout(ACQUIRE_TIMEOUT, wait).await.ok(),
        };
        if permit.is_none() {
            self.update_partition(tool, |partition| partition.saturated_at = Some(Instant::now()));
        }
        if permit.is_none() || is_saturated {
            self.capacity_changed.notify_one();
        }
        permit
    }

    /// Grows the window, but only as far as the tool has shown that it handles the load.
    pub fn record_success(&self, tool: &str) {
        self.update_partition(tool, |partition| {
            let proven = partition.permit_count * WINDOW_GROWTH;
            let grow = |window: usize| (window + WINDOW_GROWTH - 1).min(proven).max(window).max(INITIAL_WINDOW);
            partition.window = partition.window.map(grow);
        });
    }

    pub fn record_unknown_outcome(&self, tool: &str) {
        self.update_partition(tool, |partition| partition.window = partition.window.map(|window| window.div_ceil(2)));
    }

    /// Returns how many more permits each tool that has been called could get.
    pub fn list_capacities(&self) -> BTreeMap<String, u32> {
        let partitions = self.partitions.lock();
        partitions.keys().map(|tool| (tool.to_string(), self.get_capacity(&partitions, tool) as u32)).collect()
    }

    fn try_acquire_permit(self: &Arc<Self>, tool: &Arc<str>) -> Option<BulkheadPermit> {
        let mut partitions = self.partitions.lock();
        if self.get_capacity(&partitions, tool) == 0 {
            return None;
        }
        partitions.get_mut(tool)?.permit_count += 1;
        Some(BulkheadPermit { tool: tool.clone(), bulkhead: self.clone() })
    }

    fn get_capacity(&self, partitions: &BTreeMap<Arc<str>, Partition>, tool: &str) -> usize {
        let partition = &partitions[tool];
        let total_count: usize = partitions.values().map(|partition| partition.permit_count).sum();
        let free_count = self.slot_count.saturating_sub(total_count);
        let share = match self.has_multiple_tools {
            // The largest n with permit_count + n <= PERMITS_PER_FREE_SLOT * (free_count - n).
            true => {
                (PERMITS_PER_FREE_SLOT * free_count).saturating_sub(partition.permit_count)
                    / (PERMITS_PER_FREE_SLOT + 1)
            }
            false => free_count,
        };
        // The reserved slots are for idle tools, but not for one that was saturated itself.
        let may_use_reserve = total_count == 0 || partition.permit_count == 0 && !partition.is_saturated();
        let window_capacity =
            partition.window.map_or(usize::MAX, |window| window.saturating_sub(partition.permit_count));
        share.max(may_use_reserve.into()).min(window_capacity)
    }

    fn update_partition(&self, tool: &str, modify: impl FnOnce(&mut Partition)) {
        if let Some(partition) = self.partitions.lock().get_mut(tool) {
            modify(partition);
        }
    }
}

impl Partition {
    fn new(uses_slow_start: bool) -> Self {
        Self {
            permit_count: 0,
            window: uses_slow_start.then_some(INITIAL_WINDOW),
            released_at: Instant::now(),
            saturated_at: None,
            wait_order: Arc::default(),
        }
    }

    fn is_saturated(&self) -> bool {
        self.saturated_at.is_some_and(|time| time.elapsed() < SATURATION_TTL)
    }
}

impl Drop for BulkheadPermit {
    fn drop(&mut self) {
        self.bulkhead.update_partition(&self.tool, |partition| {
            partition.permit_count -= 1;
            partition.released_at = Instant::now();
        });
        self.bulkhead.permit_released.notify_waiters();
        if self.bulkhead.partitions.lock().values().any(Partition::is_saturated) {
            self.bulkhead.capacity_changed.notify_one();
        }
    }
}
