//! A process: the real worker and dispatcher, on a store, a queue, a model and tools that are all this one object.
//!
//! All of its I/O passes through here, so that is where it is frozen or killed.

use super::invariants::MockTraceExporter;
use super::state::{Outage, Simulation};
use bytes::Bytes;
use parking_lot::Mutex;
use std::future::pending;
use std::sync::Arc;
use tokio::sync::broadcast;
use tokio::time::sleep_until;
use tokio_util::sync::CancellationToken;
use turno_backends::memory::LocalQueue;
use turno_core::repository::Repository;
use turno_dispatcher::Dispatcher;
use turno_store::queue::Queue;
use turno_worker::Worker;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ProcessRole {
    Worker,
    Dispatcher,
    Embedded,
}

pub struct SimulatedProcess {
    pub simulation: Arc<Simulation>,
    pub role: ProcessRole,
    pub killed: CancellationToken,
    pub terminated: CancellationToken,
    pub freeze: Outage,
    /// From the store.
    pub store_partition: Outage,
    pub notifications: broadcast::Sender<Bytes>,
    pub dispatcher: Mutex<Option<Arc<Dispatcher>>>,
}

/// Starts a process, and another whenever it ends.
pub async fn supervise_process(simulation: Arc<Simulation>, role: ProcessRole) {
    loop {
        let process = SimulatedProcess::new(&simulation, role);
        simulation.processes.lock().push(Arc::downgrade(&process));
        // Dropping a worker aborts every task that it has spawned.
        process.killed.run_until_cancelled(process.run_until_terminated()).await;
        process.killed.cancel();
        simulation.sleep_random(10..1500).await;
    }
}

impl SimulatedProcess {
    pub fn new(simulation: &Arc<Simulation>, role: ProcessRole) -> Arc<Self> {
        Arc::new(Self {
            simulation: simulation.clone(),
            role,
            killed: CancellationToken::new(),
            terminated: CancellationToken::new(),
            freeze: Outage::default(),
            store_partition: Outage::default(),
            notifications: broadcast::Sender::new(64),
            dispatcher: None.into(),
        })
    }

    pub async fn create_dispatcher(self: &Arc<Self>) -> Option<(Arc<Dispatcher>, Arc<dyn Queue>)> {
        let repository = Repository::open(self.clone(), self.simulation.sample_range(0..u64::MAX)).await.ok()?;
        let queue: Arc<dyn Queue> =
            if self.role == ProcessRole::Embedded { Arc::new(LocalQueue::new()) } else { self.clone() };
        let traces = Box::new(MockTraceExporter(self.simulation.clone()));
        let dispatcher = Dispatcher::new(
            self.simulation.config.clone(),
            repository,
            queue.clone(),
            vec![traces],
            CancellationToken::new(),
        );
        Some((dispatcher.unwrap(), queue))
    }

    async fn run_until_terminated(self: &Arc<Self>) -> Option<()> {
        let (dispatcher, queue) = self.create_dispatcher().await?;
        dispatcher.recover_tasks().await.ok()?;
        let dispatch = async {
            if self.role == ProcessRole::Worker {
                pending::<()>().await;
            }
            let _registration = DispatcherRegistration::new(self, dispatcher.clone());
            dispatcher.run_background().await
        };
        let work = async {
            if self.role == ProcessRole::Dispatcher {
                return self.terminated.cancelled().await;
            }
            let repository = dispatcher.repository.clone();
            Worker::new(
                self.simulation.config.clone(),
                repository,
                queue,
                self.clone(),
                self.clone(),
                self.terminated.clone(),
            )
            .run_until_stopped()
            .await;
        };
        tokio::select! {
            biased;
            () = dispatcher.repository.run_background() => None,
            never = dispatch => match never {},
            () = work => Some(()),
        }
    }

    /// Waits out a freeze. Never returns for a killed process.
    pub async fn wait_until_runnable(&self) {
        while let Some(until) = self.freeze.get_deadline() {
            sleep_until(until).await;
        }
        if self.killed.is_cancelled() {
            pending::<()>().await;
        }
    }

    /// A point between two steps that matter, where a crash or a freeze is likelier than elsewhere.
    pub async fn inject_process_fault(&self) {
        if self.simulation.should_inject_fault("crash", 0.002) {
            self.killed.cancel();
        } else if self.simulation.should_inject_fault("freeze", 0.004) {
            self.freeze.start_for(self.simulation.sample_duration(100..6000));
        }
        self.wait_until_runnable().await;
    }
}

/// Exposes a process's dispatcher to users while it runs. Dropping it breaks the reference cycle between the two.
struct DispatcherRegistration<'a>(&'a SimulatedProcess);

impl<'a> DispatcherRegistration<'a> {
    fn new(process: &'a SimulatedProcess, dispatcher: Arc<Dispatcher>) -> Self {
        *process.dispatcher.lock() = Some(dispatcher);
        Self(process)
    }
}

impl Drop for DispatcherRegistration<'_> {
    fn drop(&mut self) {
        self.0.dispatcher.lock().take();
    }
}
