//! Runs one test on each back end.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BackendKind {
    Embedded,
    Cluster,
}

/// Generates the tests `NAME::embedded` and `NAME::cluster` from each `async fn NAME(backend: BackendKind)`.
macro_rules! on_both_backends {
    ($($test:ident),+ $(,)?) => {$(
        mod $test {
            #[tokio::test(flavor = "multi_thread", worker_threads = 2)]
            async fn embedded() {
                super::$test($crate::support::backends::BackendKind::Embedded).await;
            }

            #[tokio::test(flavor = "multi_thread", worker_threads = 2)]
            async fn cluster() {
                super::$test($crate::support::backends::BackendKind::Cluster).await;
            }
        }
    )+};
}
pub(crate) use on_both_backends;

pub fn get_redis_url() -> String {
    read_server_url("TURNO_TEST_REDIS_URL")
}

pub fn get_amqp_url() -> String {
    read_server_url("TURNO_TEST_AMQP_URL")
}

/// Returns a unique namespace, so that all tests can share the servers.
pub fn generate_namespace() -> String {
    format!("test-{:016x}", rand::random::<u64>())
}

fn read_server_url(variable: &str) -> String {
    let panic_if_unset = |_| panic!("{variable} is not set; run the tests with tests/run, which starts the servers");
    std::env::var(variable).unwrap_or_else(panic_if_unset)
}
