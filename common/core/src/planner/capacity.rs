//! The capacity of each wait queue, and the checks that acquire permits in order.

use super::Check;
use crate::batch::Batch;
use crate::task::Task;
use crate::task::event::{Event, Wait};
use crate::wait_queue::{Permit, QUARANTINE_CAPACITY, WaitQueue, WaitQueueKind};
use turno_config::Config;

impl WaitQueue {
    /// Returns the maximum value of the queue's meter, or `None` if the current configuration sets no such limit.
    pub fn get_capacity(&self, config: &Config, batch: Option<&Batch>) -> Option<i64> {
        match self.kind {
            WaitQueueKind::RateLimit => config.get_limit(self.get_limit_name()).map(|limit| limit.capacity),
            WaitQueueKind::Concurrency => config.find_tool(None, &self.resource)?.max_concurrent.map(i64::from),
            WaitQueueKind::Budget => batch?.budget.map(|budget| budget.0),
            WaitQueueKind::DailyBudget => config.agents.get(&self.resource)?.daily_budget.map(|budget| budget.0),
            WaitQueueKind::Serial => Some(1),
            WaitQueueKind::Quarantine => Some(QUARANTINE_CAPACITY),
            WaitQueueKind::Bulkhead
            | WaitQueueKind::Pause
            | WaitQueueKind::BatchPause
            | WaitQueueKind::ModelOutage
            | WaitQueueKind::ToolOutage => None,
        }
    }
}

/// A permit that a step needs, with the capacity of its wait queue.
pub(super) struct CapacityRequest {
    pub permit: Permit,
    pub capacity: i64,
    pub detail: String,
}

/// Returns checks that acquire all of `requests` or none. `requests` is ordered from narrow queues to wide ones, and a
/// waiting task retains only permits of narrower queues than the one it waits in. So waiters cannot deadlock, and a
/// task that needs several contended queues eventually acquires them all.
pub(super) fn build_capacity_checks(task: &Task, requests: &[CapacityRequest]) -> Vec<Check> {
    let mut checks = Vec::new();
    for (index, CapacityRequest { permit, capacity, detail }) in requests.iter().enumerate() {
        let retained_queues = requests[..index].iter().map(|narrower| narrower.permit.queue.clone()).collect();
        let fallback = Event::Suspended {
            wait: Some(Wait::Queue { permit: permit.clone(), retained_queues, detail: detail.clone() }),
        };
        let held_amount = task.get_permit_amount(&permit.queue);
        // A permit of amount 0 delays no other task, so it skips the order check.
        if held_amount.is_none() && permit.amount > 0 {
            checks.push(Check { guard: permit.queue.build_order_guard(task.id), fallback: fallback.clone() });
        }
        checks.push(Check {
            guard: permit.queue.build_capacity_guard(permit.amount - held_amount.unwrap_or(0), *capacity),
            fallback,
        });
    }
    checks
}
