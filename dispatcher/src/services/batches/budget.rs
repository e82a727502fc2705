//! Finds the budget that has stopped a batch.

use super::BatchService;
use crate::services::Result;
use turno_core::batch::Batch;
use turno_core::keys::{self, WaiterMember};
use turno_core::wait_queue::WaitQueueKind;
use turno_types::api::{BudgetKind, ExhaustedBudget};
use turno_types::money::Usd;

impl BatchService {
    /// For a batch with tasks that wait for a budget. Such a wait is routine while other tasks hold reservations, so a
    /// budget is exhausted only if it has none and its first waiter does not fit.
    pub(super) async fn find_exhausted_budget(&self, batch: &Batch) -> Result<Option<ExhaustedBudget>> {
        let reservations = self.repository.get_counters(keys::RESERVED).await?;
        let budgets = [
            (BudgetKind::Batch, WaitQueueKind::Budget.to_queue(batch.id)),
            (BudgetKind::Daily, WaitQueueKind::DailyBudget.to_queue(&batch.spec.agent)),
        ];
        for (kind, queue) in budgets {
            let meter_name = queue.to_string();
            let Some(allowance) = queue.get_capacity(&self.config, Some(batch)) else { continue };
            if reservations.contains_key(&meter_name) {
                continue;
            }
            let first_waiter = self.repository.scan_index(queue.get_waiter_range().scan_first(1)).await?.pop();
            let Some(first_waiter) = first_waiter.and_then(|member| WaiterMember::parse(&member)) else { continue };
            let meter = self.repository.store.read_meters(&[meter_name]).await?.pop().unwrap_or_default();
            if first_waiter.permit.amount > allowance - meter.used {
                return Ok(Some(ExhaustedBudget { kind, amount: Usd(allowance) }));
            }
        }
        Ok(None)
    }
}
