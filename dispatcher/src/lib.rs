//! Serves users' requests and schedules tasks. It never calls a model or a tool.
//!
//! [`transport`] calls [`services`], which alone check permissions. The scheduler and the feed [`consumers`] run in the
//! background, and depend on neither.

pub mod audit;
pub mod auth;
mod availability;
mod blocking;
pub mod consumers;
mod error;
pub mod files;
mod index_scans;
mod metrics;
mod review_view;
mod scheduler;
pub mod services;
mod supervisor;
pub mod transport;

use audit::AuditContext;
use audit::signer::{CheckpointConsumer, CheckpointSigner};
use auth::UserRegistry;
use availability::Availability;
use consumers::{ConsumerContext, FeedConsumer};
use scheduler::Scheduler;
use scheduler::unreadable::CorruptionScanner;
use services::{
    AuditService, BackupService, BatchService, ClusterService, MonitoringService, ReviewService, SearchService,
    TaskService,
};
use std::convert::Infallible;
use std::sync::Arc;
use tokio_util::sync::CancellationToken;
use turno_config::{Config, ConfigError};
use turno_core::repository::Repository;
use turno_store as store;
use turno_store::queue::Queue;

/// Wires the services, the scheduler and the feed consumers of one process.
pub struct Dispatcher {
    pub config: Arc<Config>,
    pub repository: Arc<Repository>,
    pub users: UserRegistry,
    pub tasks: TaskService,
    pub batches: BatchService,
    pub reviews: ReviewService,
    pub search: SearchService,
    pub cluster: ClusterService,
    pub monitoring: MonitoringService,
    pub audit: AuditService,
    pub backups: BackupService,
    pub consumers: Arc<ConsumerContext>,
    scheduler: Scheduler,
    signer: Arc<CheckpointSigner>,
    availability: Arc<Availability>,
    /// Ends the streams and jobs that would otherwise block a graceful shutdown.
    shutdown: CancellationToken,
}

impl Dispatcher {
    pub fn new(
        config: Arc<Config>,
        repository: Arc<Repository>,
        queue: Arc<dyn Queue>,
        mut consumers: Vec<Box<dyn FeedConsumer>>,
        shutdown: CancellationToken,
    ) -> Result<Arc<Self>, ConfigError> {
        let users = UserRegistry::new(config.clone())?;
        let signer = Arc::new(CheckpointSigner::new(&config)?);
        let availability = Arc::new(Availability::new(repository.clone(), queue.clone()));
        let corruption_scanner = CorruptionScanner::new(repository.clone());
        let audit_context =
            AuditContext { config: config.clone(), repository: repository.clone(), signer: signer.clone() };
        consumers.push(Box::new(CheckpointConsumer::new(signer.clone())));
        let consumers = Arc::new(ConsumerContext {
            config: config.clone(),
            repository: repository.clone(),
            shutdown: shutdown.clone(),
            consumers,
        });
        Ok(Arc::new(Self {
            tasks: TaskService {
                config: config.clone(),
                repository: repository.clone(),
                availability: availability.clone(),
                shutdown: shutdown.clone(),
            },
            batches: BatchService {
                config: config.clone(),
                repository: repository.clone(),
                availability: availability.clone(),
                corruption_scanner: corruption_scanner.clone(),
            },
            reviews: ReviewService {
                config: config.clone(),
                repository: repository.clone(),
                availability: availability.clone(),
            },
            search: SearchService { config: config.clone(), repository: repository.clone() },
            cluster: ClusterService {
                config: config.clone(),
                repository: repository.clone(),
                availability: availability.clone(),
                corruption_scanner: corruption_scanner.clone(),
            },
            monitoring: MonitoringService {
                config: config.clone(),
                repository: repository.clone(),
                availability: availability.clone(),
                corruption_scanner: corruption_scanner.clone(),
                consumers: consumers.clone(),
            },
            audit: AuditService {
                context: audit_context,
                availability: availability.clone(),
                consumers: consumers.clone(),
                shutdown: shutdown.clone(),
            },
            backups: BackupService {
                config: config.clone(),
                repository: repository.clone(),
                availability: availability.clone(),
                corruption_scanner: corruption_scanner.clone(),
                signer: signer.clone(),
                shutdown: shutdown.clone(),
            },
            scheduler: Scheduler { config: config.clone(), repository: repository.clone(), queue, corruption_scanner },
            config,
            repository,
            users,
            consumers,
            signer,
            availability,
            shutdown,
        }))
    }

    /// On an exclusive store, reclaims the previous process's tasks without waiting for their leases to expire. Call it
    /// before this process's worker starts.
    pub async fn recover_tasks(&self) -> store::Result<()> {
        if self.availability.refresh_restore_state().await? {
            return Ok(());
        }
        if self.repository.store.is_exclusive() {
            scheduler::unreadable::restore_fence(&self.repository).await?;
            scheduler::reaper::reclaim_all_tasks(&self.repository).await?;
            scheduler::propagation::discard_staging_batches(&self.repository).await?;
        }
        Ok(())
    }

    /// Runs the scheduler and the feed consumers while this process is the leader. It is cancellation-safe.
    pub async fn run_background(&self) -> Infallible {
        let run_leader_jobs = || async {
            tokio::join!(scheduler::run_scheduler(&self.scheduler), consumers::run_consumers(&self.consumers)).0
        };
        let run_jobs = || async {
            tokio::join!(
                scheduler::run_as_leader(&self.repository, run_leader_jobs),
                self.signer.verify_chain_at_startup(&self.repository)
            )
            .0
        };
        tokio::join!(self.availability.run_unless_restoring(run_jobs), self.availability.poll_broker_health()).0
    }

    /// Fails while the store or the broker is unavailable.
    pub async fn check_readiness(&self) -> services::Result<()> {
        self.repository.check_health().await?;
        Ok(self.availability.refresh_broker_health().await?)
    }
}
