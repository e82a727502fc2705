use super::servers::{Daemon, TcpProxy, generate_certificate};
use super::{ToolFixture, assert_contains, assert_error};
use crate::support::servers::find_free_port;
use crate::support::wait_until;
use futures_util::future::join_all;
use rustix::process::{Pid, Signal, kill_process};
use serde_json::json;
use std::process::Command;
use tempfile::TempDir;
use turno_types::tool::ToolErrorKind::{NotSent, RateLimited, Rejected, Unauthorized, Unknown};

const ENDLESS: &str = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n)";

/// Tools on one database, each as its name, its effect and its query.
fn create_fixture(connection: &str, tools: &[(&str, &str, &str)], files: &[(&str, &str)]) -> ToolFixture {
    let table = |&(name, effect, query): &(&str, &str, &str)| {
        let timeout = if name == "endless" { "1s" } else { "30s" };
        format!(
            "[tools.{name}]\neffect = '{effect}'\ntimeout = '{timeout}'\ninput_schema.type = 'object'
             sql = {{ {connection}, max_rows = 2, query = '''{query} ''' }}\n"
        )
    };
    ToolFixture::with_files(&String::from_iter(tools.iter().map(table)), files)
}

/// What both databases must do alike.
async fn assert_sql_contract(connection: &str, files: &[(&str, &str)]) {
    let fixture = create_fixture(
        connection,
        &[
            ("create", "write", "CREATE TABLE users (id bigint PRIMARY KEY, name text)"),
            ("add", "write", "INSERT INTO users VALUES (:id, :name)"),
            ("find", "read", "SELECT * FROM users WHERE name = :name OR id = :id"),
            ("many", "read", &format!("{ENDLESS} SELECT i FROM n")),
            ("sneak", "read", "DELETE FROM users"),
            ("both", "write", "UPDATE users SET name = 'x'; INSERT INTO users VALUES (:id, 'y')"),
            ("purge", "write", "DELETE FROM users RETURNING name"),
            ("endless", "write", &format!("DELETE FROM users; {ENDLESS} SELECT count(*) FROM n")),
            ("typo", "read", "SELECT nmae FROM users"),
        ],
        files,
    );
    fixture.call_for_text("create", "{}").await;
    let user = json!({ "id": i64::MAX, "name": "Ó'Brien'); DELETE FROM users; --" });
    assert_eq!(fixture.call_for_text("add", &user).await, r#"{"rows_changed":1}"#);
    assert_error(fixture.call_tool("sneak", "{}").await, Rejected, "read");
    assert_error(fixture.call_tool("both", &user).await, Rejected, "constraint");
    assert_error(fixture.call_tool("endless", "{}").await, Rejected, "rolled back");
    assert_contains(fixture.check_table("tools.purge").await.unwrap(), "accepts the query");
    assert_contains(fixture.check_table("tools.sneak").await.unwrap_err(), "set effect");
    assert_contains(fixture.check_table("tools.typo").await.unwrap_err(), "nmae");
    assert_eq!(fixture.call_for_text("find", json!({ "name": user["name"] })).await, json!([user]).to_string());
    assert_eq!(fixture.call_for_text("find", r#"{"id": 1}"#).await, "[]");

    let notice = "\n[only the first 2 rows are shown]";
    assert_eq!(fixture.call_for_text("many", "{}").await, format!(r#"[{{"i":1}},{{"i":2}}]{notice}"#));
    join_all((0..20).map(|id| fixture.call_for_text("add", json!({ "id": id })))).await;
    assert_eq!(fixture.call_for_text("find", r#"{"id": 7}"#).await, r#"[{"id":7,"name":null}]"#);
    assert_eq!(fixture.call_for_text("both", r#"{"id": 20}"#).await, r#"{"rows_changed":22}"#);
    let purged = fixture.call_for_text("purge", "{}").await;
    assert!(purged.starts_with(r#"{"rows_changed":22,"rows":[{"name":"#) && purged.ends_with(notice), "{purged}");
    assert_eq!(fixture.call_for_text("purge", "{}").await, r#"{"rows_changed":0,"rows":[]}"#);
}

#[tokio::test]
async fn sqlite_keeps_the_contract() {
    assert_sql_contract("url = 'sqlite:shop.db'", &[("shop.db", "")]).await;

    let values = [("t", "read", "SELECT :a a, :b b, :c c, :d d, :e e, x'00ff' f")];
    let input = r#"{"a": 19.99, "b": 12345678901234567890123, "c": true, "d": [1, 2], "e": "007"}"#;
    let row = r#"[{"a":19.99,"b":"12345678901234567890123","c":1,"d":"[1,2]","e":"007","f":"\\x00ff"}]"#;
    assert_eq!(
        create_fixture("url = 'sqlite://shop.db'", &values, &[("shop.db", "")]).call_for_text("t", input).await,
        row
    );

    let mistyped = create_fixture("url = 'sqlite:absent.db'", &[("t", "write", "SELECT 1")], &[]);
    assert_error(mistyped.call_tool("t", "{}").await, Rejected, "absent.db");
    assert!(!mistyped.resolve_path("absent.db").exists());
}

struct Postgres {
    port: u16,
    certificate: String,
    _daemon: Daemon,
    directory: TempDir,
}

impl Postgres {
    async fn start_server() -> Self {
        let directory = TempDir::new().unwrap();
        let port = find_free_port();
        let certificate = generate_certificate(directory.path());
        let mut command = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/services/postgres"));
        command.arg(directory.path()).args([&port.to_string(), "open-sesame"]);
        let daemon = Daemon::spawn_command(&mut command, port, Signal::QUIT).await;
        let probe = create_fixture(&format_plaintext_url(port), &[("t", "read", "SELECT 1")], &[]);
        wait_until("PostgreSQL to take clients", async || probe.call_tool("t", "{}").await).await;
        Self { port, certificate, _daemon: daemon, directory }
    }

    /// Makes open and future sessions read-only, as they are on a demoted primary.
    fn set_read_only(&self) {
        let data_directory = self.directory.path().join("data");
        std::fs::write(data_directory.join("postgresql.auto.conf"), "default_transaction_read_only = on").unwrap();
        let pid_file = std::fs::read_to_string(data_directory.join("postmaster.pid")).unwrap();
        let pid = Pid::from_raw(pid_file.lines().next().unwrap().parse().unwrap()).unwrap();
        kill_process(pid, Signal::HUP).unwrap();
    }
}

fn format_plaintext_url(port: u16) -> String {
    format!("url = 'postgres://shop:open-sesame@127.0.0.1:{port}/postgres?sslmode=disable'")
}

#[tokio::test]
async fn postgres_keeps_the_contract_over_tls_and_its_values_exact() {
    let postgres = Postgres::start_server().await;
    let url = format_plaintext_url(postgres.port).replace("disable", "verify-full");
    assert_sql_contract(&format!("{url}, ca_file = 'ca.pem'"), &[("ca.pem", &postgres.certificate)]).await;
    assert_error(
        create_fixture(&url, &[("t", "read", "SELECT 1")], &[]).call_tool("t", "{}").await,
        NotSent,
        "ca_file",
    );

    let query = "SELECT :n::numeric n, :day::date AS day, :at::timestamptz at, :doc::jsonb doc, :tags::text[] tags,
        :yes::bool yes, :none::uuid none, :mood::mood mood, pg_sleep(0) r";
    let tools = [("create", "write", "CREATE TYPE mood AS ENUM ('glad')"), ("t", "read", query)];
    let fixture = create_fixture(&format_plaintext_url(postgres.port), &tools, &[]);
    fixture.call_for_text("create", "{}").await;
    let row = concat!(
        r#"{"n":123456789012345678901234567890.1230,"day":"2027-01-05","at":"2027-01-05T10:00:00.000001+00:00","#,
        r#""doc":{"id": 12345678901234567890},"tags":["a,\"b\\",null],"yes":true,"none":null,"mood":"glad","r":""}"#
    );
    assert_eq!(fixture.call_for_text("t", row).await, format!("[{row}]"));
}

#[tokio::test]
async fn in_postgres_only_a_lost_commit_has_an_unknown_outcome() {
    let postgres = Postgres::start_server().await;
    let proxy = TcpProxy::forward_to(postgres.port).await;
    let tools = [
        ("create", "write", "CREATE TABLE refunds (id int UNIQUE DEFERRABLE INITIALLY DEFERRED)"),
        ("add", "write", "INSERT INTO refunds VALUES (:id)"),
        ("all", "read", "SELECT id FROM refunds"),
    ];
    let fixture = create_fixture(
        &format_plaintext_url(proxy.port).replace("open-sesame", "${file:password}"),
        &tools,
        &[("password", "outdated")],
    );
    assert_error(fixture.call_tool("create", "{}").await, Unauthorized, "check the user and password");
    std::fs::write(fixture.resolve_path("password"), "open-sesame").unwrap();
    fixture.call_for_text("create", "{}").await;

    proxy.state.lock().disconnect_on = Some("INSERT");
    assert_error(fixture.call_tool("add", r#"{"id": 1}"#).await, RateLimited, "rolled back");
    proxy.state.lock().disconnect_on = Some("COMMIT");
    assert_error(fixture.call_tool("add", r#"{"id": 2}"#).await, Unknown, "commit");
    assert_error(fixture.call_tool("add", r#"{"id": 2}"#).await, Rejected, "duplicate key");
    assert_eq!(fixture.call_for_text("all", "{}").await, r#"[{"id":2}]"#);

    drop(postgres);
    assert_error(fixture.call_tool("add", r#"{"id": 3}"#).await, NotSent, "cannot connect");
}

#[tokio::test]
async fn sslrootcert_names_the_certificate_authority() {
    let postgres = Postgres::start_server().await;
    let call_with_parameters = async |parameters| {
        let url = format_plaintext_url(postgres.port).replace("sslmode=disable", parameters);
        create_fixture(&url, &[("t", "read", "SELECT 1 n")], &[("root ca.pem", &postgres.certificate)])
            .call_tool("t", "{}")
            .await
    };
    for parameters in ["sslrootcert=root%20ca.pem&sslmode=verify-full", "sslrootcert=root%20ca.pem"] {
        assert_eq!(&*call_with_parameters(parameters).await.unwrap().text, r#"[{"n":1}]"#);
    }
    assert_error(call_with_parameters("sslrootcert=system").await, NotSent, "TLS handshake");
    assert_error(call_with_parameters("sslrootcert=absent.pem").await, NotSent, "absent.pem");
}

#[tokio::test]
async fn after_a_failover_a_write_is_retried_on_the_new_primary() {
    let (old_primary, new_primary) = tokio::join!(Postgres::start_server(), Postgres::start_server());
    let tools =
        [("create", "write", "CREATE TABLE refunds (id int)"), ("add", "write", "INSERT INTO refunds VALUES (1)")];
    for server in [&old_primary, &new_primary] {
        create_fixture(&format_plaintext_url(server.port), &tools, &[]).call_for_text("create", "{}").await;
    }
    let both_hosts = format_plaintext_url(old_primary.port)
        .replace("/postgres?", &format!(",127.0.0.1:{}/postgres?", new_primary.port));
    let fixture = create_fixture(&both_hosts, &tools, &[]);
    fixture.call_for_text("add", "{}").await;

    old_primary.set_read_only();
    let error =
        wait_until("the old primary to be read-only", async || fixture.call_tool("add", "{}").await.err()).await;
    assert_error(Err::<(), _>(error), RateLimited, "read-only");
    assert_eq!(fixture.call_for_text("add", "{}").await, r#"{"rows_changed":1}"#);
}
