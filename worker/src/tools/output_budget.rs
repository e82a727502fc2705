//! Bounds the memory and the threads that the outputs of concurrent calls use.
//!
//! Outputs grow into a shared pool of bytes. When that is exhausted, a call stops reading until it gets one of a few
//! overflow permits. Such a permit covers an output of any permitted size, so half-read outputs cannot deadlock.

use parking_lot::Mutex;
use std::num::NonZero;
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::{Instant, sleep};
use turno_types::tool::{ToolError, ToolErrorKind};

/// An output up to this many bytes needs no reservation. The default `max_output` is below it.
pub const SMALL_OUTPUT_BYTES: usize = 128 << 10;
const SHARED_POOL_BYTES: usize = 64 << 20;
const OVERFLOW_PERMIT_COUNT: usize = 4;
/// Parsed JSON can take tens of times the memory of its text.
const MAX_LARGE_EVALUATIONS: usize = 2;

pub struct OutputBudget {
    shared_bytes: Arc<Semaphore>,
    overflow_permits: Arc<Semaphore>,
    small_evaluations: Arc<Semaphore>,
    large_evaluations: Arc<Semaphore>,
}

impl Default for OutputBudget {
    fn default() -> Self {
        let core_count = std::thread::available_parallelism().map_or(1, NonZero::get);
        Self {
            shared_bytes: Semaphore::new(SHARED_POOL_BYTES).into(),
            overflow_permits: Semaphore::new(OVERFLOW_PERMIT_COUNT).into(),
            small_evaluations: Semaphore::new(core_count).into(),
            large_evaluations: Semaphore::new(MAX_LARGE_EVALUATIONS).into(),
        }
    }
}

/// The memory that one call's output holds. Dropping it releases that memory to the budget.
pub struct OutputReservation {
    budget: Arc<OutputBudget>,
    held: Mutex<HeldPermits>,
    /// How long it has waited for an overflow permit. Locked during that wait.
    wait_time: tokio::sync::Mutex<Duration>,
}

struct HeldPermits {
    covered_byte_count: usize,
    permits: Vec<OwnedSemaphorePermit>,
}

impl OutputReservation {
    pub fn new(budget: Arc<OutputBudget>) -> Self {
        let held = HeldPermits { covered_byte_count: SMALL_OUTPUT_BYTES, permits: Vec::new() };
        Self { budget, held: held.into(), wait_time: Duration::ZERO.into() }
    }

    /// Waits until the output may hold `byte_count` bytes, and returns how long it waited.
    pub async fn reserve_bytes(&self, byte_count: usize) -> Duration {
        if self.try_reserve_shared_bytes(byte_count) {
            return Duration::ZERO;
        }
        let mut wait_time = self.wait_time.lock().await;
        let start_time = Instant::now();
        let permit = self.budget.overflow_permits.clone().acquire_owned().await.expect("it is never closed");
        *self.held.lock() = HeldPermits { covered_byte_count: usize::MAX, permits: vec![permit] };
        *wait_time = start_time.elapsed();
        *wait_time
    }

    /// A timer for reading the output: it sleeps for `duration`, and longer by the time spent waiting for memory.
    pub async fn sleep_excluding_wait(&self, duration: Duration) {
        let earlier_wait_time = *self.wait_time.lock().await;
        sleep(duration).await;
        let wait_time = *self.wait_time.lock().await;
        if wait_time > earlier_wait_time {
            sleep(wait_time.min(duration)).await;
        }
    }

    fn try_reserve_shared_bytes(&self, byte_count: usize) -> bool {
        let mut held = self.held.lock();
        if byte_count <= held.covered_byte_count {
            return true;
        }
        let increment = (byte_count - held.covered_byte_count).next_multiple_of(SMALL_OUTPUT_BYTES);
        let permit_count = u32::try_from(increment).unwrap_or(u32::MAX);
        let Ok(permit) = self.budget.shared_bytes.clone().try_acquire_many_owned(permit_count) else { return false };
        held.covered_byte_count += increment;
        held.permits.push(permit);
        true
    }

    /// Runs `work` on an output of `byte_count` bytes. It moves to a blocking thread unless the output is small and
    /// `has_rule` is false.
    pub async fn process_output<T: Send + 'static>(
        &self,
        byte_count: usize,
        has_rule: bool,
        work: impl FnOnce() -> Result<T, ToolError> + Send + 'static,
    ) -> Result<T, ToolError> {
        let semaphore = match byte_count {
            ..=SMALL_OUTPUT_BYTES if !has_rule => return work(),
            ..=SMALL_OUTPUT_BYTES => &self.budget.small_evaluations,
            _ => &self.budget.large_evaluations,
        };
        self.reserve_bytes(byte_count).await;
        let permit = semaphore.clone().acquire_owned().await;
        let job = tokio::task::spawn_blocking(move || {
            let _permit = permit;
            work()
        });
        job.await
            .map_err(|error| ToolErrorKind::Unknown.with_message(format!("processing the output failed: {error}")))?
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use futures_util::FutureExt;

    #[tokio::test]
    async fn an_output_waits_while_the_pool_and_the_overflow_permits_are_taken() {
        let budget = Arc::new(OutputBudget::default());
        let try_reserve = |byte_count| {
            let reservation = OutputReservation::new(budget.clone());
            reservation.reserve_bytes(byte_count).now_or_never().map(|_| reservation)
        };
        let mut reservations: Vec<_> = (0..256).map_while(|_| try_reserve(16 << 20)).collect();
        assert_eq!(reservations.len(), 8);
        assert!(try_reserve(SMALL_OUTPUT_BYTES).is_some());
        reservations.pop();
        assert!(try_reserve(16 << 20).is_some());
    }

    #[tokio::test]
    async fn rules_and_large_outputs_are_processed_off_the_async_thread() {
        let reservation = OutputReservation::new(Arc::default());
        let get_thread_id = || Ok(std::thread::current().id());
        assert_eq!(reservation.process_output(1, false, get_thread_id).await, get_thread_id());
        assert_ne!(reservation.process_output(1, true, get_thread_id).await, get_thread_id());
        assert_ne!(reservation.process_output(1 << 20, false, get_thread_id).await, get_thread_id());
    }
}
