//! Parsing and validation of `turno.toml`, and its error messages.

use secrecy::ExposeSecret;
use std::fs;
use std::path::Path;
use std::time::Duration;
use turno_config::rules::Schema;
use turno_config::{Config, OnExceeded, WebhookEvent};
use turno_types::json::Json;
use turno_types::money::{Usage, Usd};
use turno_types::tool::Effect;

const EVERYTHING: &str = include_str!("../fixtures/everything.toml");
const TOOL: &str = "[tools.t]\ncommand = ['true']";

fn parse_config(text: &str) -> Config {
    Config::parse(text, Path::new("/etc/turno/turno.toml")).unwrap_or_else(|error| panic!("{error}"))
}

fn ensure_agent(text: &str) -> String {
    if text.contains("[agents.") { text.into() } else { format!("{text}\n[agents.a]") }
}

fn get_parse_error(text: &str) -> String {
    Config::parse(text, Path::new("turno.toml")).err().unwrap_or_else(|| panic!("accepted:\n{text}")).to_string()
}

/// Each case is a text whose last line is invalid, and a substring of the expected message.
fn assert_rejected(prefix: &str, cases: &[(&str, &str)]) {
    for (text, expected) in cases {
        let text = format!("{prefix}\n{text}");
        let message = get_parse_error(&ensure_agent(&text));
        let location = format!("turno.toml:{}:", text.lines().count());
        assert!(
            message.contains(expected) && message.contains(&location),
            "{text}\n\nexpected {expected}, got\n{message}"
        );
    }
}

#[test]
fn one_agent_is_a_complete_configuration() {
    let config = parse_config("[agents.a]");
    assert_eq!(config.backend.data_dir, Path::new("/etc/turno/turno-data"));
    assert!(config.backend.cluster.is_none());
    assert_eq!(config.server.listen.to_string(), "127.0.0.1:7420");
    assert_eq!((config.worker.concurrency, config.worker.lease), (256, Duration::from_secs(15)));
    let agent = &config.agents["a"];
    assert_eq!((agent.model.as_str(), agent.max_turns, agent.max_tokens), ("claude-sonnet-5-6", 10, 8192));
    assert!(get_parse_error("").contains("there is no agent"));
}

#[test]
fn every_table_loads_without_resolving_secrets() {
    let config = parse_config(EVERYTHING);
    let cluster = config.backend.cluster.as_ref().unwrap();
    assert_eq!(cluster.ca_file.as_deref(), Some(Path::new("/etc/turno/ca.pem")));
    assert!(cluster.redis_url.resolve_text().unwrap_err().0.contains("/etc/turno/redis-url"));
    assert_eq!(config.worker.listen.unwrap().to_string(), "127.0.0.1:7421");
    assert_eq!(config.model.idle_timeout, Duration::from_secs(90));
    assert_eq!(config.webhooks["ops"].events, [WebhookEvent::Approval, WebhookEvent::Doubt]);

    let agent = &config.agents["support"];
    assert_eq!(agent.max_cost, Some(Usd(500_000_000)));
    assert_eq!(agent.request.as_ref().unwrap().as_str(), r#"{"output_config":{"effort":"low"}}"#);
    let approval = config.tools["refund_order"].approval.as_ref().unwrap();
    assert_eq!((approval.approvers, approval.expires), (2, Duration::from_hours(7 * 24)));
    let definition = config.tools["get_orders"].to_definition("get_orders").unwrap();
    assert_eq!(definition.input_schema.as_str(), r#"{"type":"object","properties":{"user":{"type":"integer"}}}"#);
}

#[test]
fn the_manuals_example_loads() {
    let example = include_str!("../../docs/configuration.md").split("```").nth(1).unwrap();
    assert_eq!(*parse_config(example.strip_prefix("toml").unwrap()).get_tool_names(), ["refund_order"]);
}

#[test]
fn only_reads_skip_approval_by_default() {
    let config = parse_config(EVERYTHING);
    let get_policy = |name: &str| (config.tools[name].effect, config.tools[name].approval.is_some());
    assert_eq!(["get_orders", "calculate"].map(get_policy), [(Effect::Read, false); 2]);
    assert_eq!(["tag", "merge"].map(get_policy), [(Effect::Idempotent, true), (Effect::Write, true)]);
}

#[test]
fn a_wildcard_never_loosens_a_tool_with_its_own_policy() {
    let config = parse_config(EVERYTHING);
    let [support, idle] = ["support", "idle"].map(|name| Some(&config.agents[name]));
    let wildcard_policy = config.find_tool(support, "crm__find").unwrap();
    assert_eq!((wildcard_policy.effect, wildcard_policy.approval.is_some()), (Effect::Write, true));
    for name in [&*Config::format_wildcard_name("crm", "contacts.merge"), "merge", "erp__find", "crm/*", "crm"] {
        assert!(config.find_tool(support, name).is_none(), "{name}");
    }
    assert!(config.find_tool(idle, "crm__find").is_none());
    assert!(config.find_tool(None, "merge").is_some());
}

#[test]
fn limits_are_ordered_by_scope() {
    let config = parse_config(EVERYTHING);
    let limits = &config.tools["refund_order"].rate_limit;
    let actual: Vec<_> = limits.iter().map(|limit| (limit.label.as_str(), limit.capacity, limit.over)).collect();
    let expected = [
        ("2 calls per 1m for each task.id on refund_order", 2, OnExceeded::Deny),
        ("60 calls per 1m on refund_order", 60, OnExceeded::Wait),
        ("5000.5 of input.amount per 24h on refund_order", 5_000_500_000, OnExceeded::Ask),
        ("400 calls per 1m on shop", 400, OnExceeded::Wait),
    ];
    assert_eq!(actual, expected);
    assert!(limits.iter().all(|limit| config.get_limit(&limit.name).unwrap().label == limit.label));
}

#[test]
fn no_counter_is_charged_twice_for_a_call() {
    let get_counters = |limits: &str| -> Vec<_> {
        let config = parse_config(&ensure_agent(&format!(
            "limits.s = {{ calls = 9, per = '1m' }}\n{TOOL}\nrate_limit = [{limits}]"
        )));
        config.tools["t"].rate_limit.iter().map(|limit| (limit.name.clone(), limit.capacity)).collect()
    };
    let name = get_counters("{ calls = 1, per = '1m' }").remove(0).0;
    let deduplicated = get_counters("'s', { calls = 7, per = '1m' }, { calls = 5, per = '60s' }, 's'");
    assert_eq!(deduplicated, [(name.clone(), 5), ("s".into(), 9)]);
    let tiers = get_counters("{ calls = 5, per = '1m', over = 'ask' }, { calls = 7, per = '1m', over = 'deny' }");
    assert_eq!(tiers, [(name.clone(), 5), (format!("{name}.deny"), 7)]);
}

#[test]
fn the_rules_digest_depends_only_on_policy() {
    let get_digest = |line: &str| parse_config(&ensure_agent(&format!("{TOOL}\n{line}"))).tools["t"].rules_digest;
    let lines = [
        "",
        "input_schema = { type = 'object' }",
        "effect = 'idempotent'",
        "allow = 'true'",
        "once = 'true'",
        "approval = 'never'",
        "approval = { approvers = 2 }",
        "rate_limit = [{ calls = 1, per = '1m' }]",
        "rate_limit = [{ calls = 2, per = '1m' }]",
    ];
    assert_eq!(std::collections::BTreeSet::from(lines.map(get_digest)).len(), lines.len());
    assert_eq!(get_digest("description = 'Reworded'"), get_digest(""));
}

#[test]
fn prices_are_built_in_and_can_be_overridden() {
    let config = parse_config(EVERYTHING);
    let usage = Usage {
        input_tokens: 1000,
        output_tokens: 100,
        cache_read_input_tokens: 2000,
        cache_creation_input_tokens: 500,
    };
    let get_cost = |model| config.get_price(model).map(|price| price.compute_cost(&usage, 100).0);
    assert_eq!(get_cost("claude-sonnet-5-6"), Some(2_000_000 + 1_000_000 + 200_000 + 1_000_000 + 400_000));
    assert_eq!(get_cost("claude-haiku-4-5-20251001"), Some(1_000_000 + 400_000 + 200_000 + 500_000 + 200_000));
    assert_eq!(get_cost("in-house"), Some(1_000_000 + 200_000 + 200_000 + 500_000 + 200_000));
    assert_eq!(get_cost("claude-sonnet-5-6-1"), None);

    let haiku = config.get_price("claude-haiku-5-5").unwrap();
    assert_eq!(haiku.compute_max_cost(100_000, 1000), Usd(20_500_000));
    assert_eq!(haiku.compute_max_cost(100_001, 1000), Usd(5 * 20_500_200));
    assert_eq!(haiku.compute_max_cost(u64::MAX, u64::MAX), Usd(i64::MAX));
}

#[test]
fn byte_order_marks_utf16_and_crlf_are_accepted() {
    let text =
        "model.api_key = '${file:key}'\n[agents.a]\nsystem = '''\nOlá\nAna'''\n[agents.b]\nsystem_file = 'system'\n";
    let encodings: [fn(String) -> Vec<u8>; 2] =
        [String::into_bytes, |text| text.encode_utf16().flat_map(u16::to_le_bytes).collect()];
    for encode in encodings {
        let directory = tempfile::tempdir().unwrap();
        for (name, text) in [("turno.toml", text), ("system", "Olá\nAna"), ("key", "k\n")] {
            fs::write(directory.path().join(name), encode(format!("\u{feff}{}", text.replace('\n', "\r\n")))).unwrap();
        }
        let config = Config::from_file(&directory.path().join("turno.toml")).unwrap();
        assert!(config.agents.values().all(|agent| agent.system.as_deref() == Some("Olá\nAna")));
        assert_eq!(config.model.api_key.resolve_text().unwrap().expose_secret(), "k");
    }
}

#[test]
fn an_error_shows_its_line_and_the_remedy() {
    let expected = "\
unknown key `max_turn`; did you mean `max_turns`?
 --> turno.toml:2:1
  |
2 | max_turn = 3
  | ^^^^^^^^";
    assert_eq!(get_parse_error("[agents.a]\nmax_turn = 3"), expected);
}

#[test]
fn invalid_settings_are_rejected() {
    assert_rejected(
        "",
        &[
            ("[agent.a]", "did you mean `agents`?"),
            ("[server]\nlisten = “a”", "plain quotes"),
            ("[server]\nlisten = '7420'", "an IP address and a port"),
            ("[backend]\namqp_url = '${A}'", "add `redis_url`"),
            ("[backend]\nredis_url = '${A}'", "add `amqp_url`"),
            ("[backend]\namqp_url = '${A}'\nredis_url = ''", "redis://HOST"),
            ("[backend]\nnamespace = 'a b'", "cannot be a name"),
            ("[worker]\nconcurrency = 0", "from 1 to"),
            ("[worker]\nconcurrency = '8'", "a whole number"),
            ("[worker]\nlease = 15", "with a unit"),
            ("[worker]\nlease = '-1s'", "from 1ms"),
            ("[model]\nbase_url = 'localhost:80'", "http://HOST"),
            ("[model]\napi_key = '${KEY'", "starts no reference"),
            ("[telemetry]\ntrace_url = 'https://a.example'", "{trace_id}"),
            ("[users.a]\ntoken = 'short'", "24 characters"),
            ("[users.a]\namqp_user = 'x'\n[users.b]\namqp_user = 'x'", "their own"),
            ("[webhooks.a]", "`url` is missing"),
            ("[webhooks.a]\nevents = ['tasks']", "did you mean `task`?"),
            ("[prices.new]", "both `input` and `output`"),
            ("[prices.new]\ninput = -1", "US dollars"),
            ("mcp.a__b.command = ['x']", "no `__`"),
        ],
    );
}

#[test]
fn invalid_agents_are_rejected() {
    assert_rejected(
        "[tools.search]\ncalculator = {}\n[agents.a]",
        &[
            ("tools = [\n'search',\n'serach']", "did you mean `search`?"),
            ("tools = ['crm/*']", "unknown tool `crm/*`"),
            ("tools = ['search', 'search']", "listed twice"),
            ("tools = 'search'", "a list"),
            ("max_tokens = -1", "from 1 to"),
            ("max_cost = 0", "raise it"),
            ("model = 'new'\ndaily_budget = 5", r#"add [prices."new"]"#),
            ("request.speed = 'fast'\nmax_cost = 5", "costs more"),
            ("system = 'a'\nsystem_file = 'b'", "one system prompt"),
            ("system_file = 'absent.md'", "cannot read"),
            ("prompt = '{{ body'", "malformed"),
            ("serial_by = 'input.id'", "unknown name `input`"),
            ("output_schema = '{'", "not JSON"),
            ("request.stream = false", "Turno sets"),
        ],
    );
}

#[test]
fn invalid_tools_are_rejected() {
    assert_rejected(
        TOOL,
        &[
            ("[tools.'a.b']", "cannot be a name"),
            ("[tools.idle]", "has no action"),
            ("effect = 'reads'", "did you mean `read`?"),
            ("input_schema = '{\"type\": \"array\"}'", "is an object"),
            ("input_schema = { type = 'objet' }", "not a JSON Schema"),
            ("input_schema = { type = 'object', anyOf = [{}] }", "refuses `anyOf`"),
            ("input_schema = { type = 'object', properties = { 'a b' = {} } }", "refuses the property"),
            ("allow = 'input.a >'", "not valid CEL"),
            ("allow = 'inptu.a'", "did you mean `input`?"),
            ("allow = 'output.a'", "unknown name `output`"),
            ("allow = 'task.field.a'", "did you mean `fields`?"),
            ("allow = 'results.other.all(r, r)'", "unknown tool `other`"),
            ("summary = '{{ amount }}'", "unknown name `amount`"),
            ("approval = 'no'", "always, never"),
            ("approval = false", "text in quotes, or a table"),
            ("[tools.t.approval]\nexpire = '1h'", "did you mean `expires`?"),
            ("[tools.t.approval]\nwhen = 'amount > 1'", "unknown name `amount`"),
            ("[users.a]\namqp_user = 'a'\nroles = ['admin']\n[tools.u]\napproval.approvers = 2", "needs 2"),
            ("rate_limit = ['shop']", "unknown limit `shop`"),
            ("rate_limit = [{ calls = 1 }]", "`per` is missing"),
            ("rate_limit = [{ total = 1, per = '1m' }]", "both `total` and `of`"),
            ("rate_limit = [{ total = nan, of = 'input.a', per = '1m' }]", "from 0.000001"),
            ("rate_limit = [{ calls = 1, per = '1m', by = 'id' }]", "unknown name `id`"),
            ("[tools.u]\nhttp.url = 'https://a.example/{{ id }}'", "unknown name `id`"),
            ("[tools.u]\nmcp = { server = 'crm', tool = 'a' }", "unknown MCP server"),
        ],
    );
}

#[test]
fn no_error_shows_a_secret() {
    for text in [
        "[users.a]\ntoken = 'hunter2'",
        "[users.a]\ntoken = 4242",
        "[users.a]\ntokn = 'hunter2'",
        "[users]\na = 'hunter2'",
        "[model]\napi_key = hunter2",
        "[model]\napi_key = \"hunter2",
        "[model]\napi_key = '''\nhunter2",
        "[model]\nhunter2",
        "[model]\napi_key = 'a'\napi_key = 'hunter2'",
        "[model]\napi_key = 7 # was hunter2",
        "[model]\nheaders = 'hunter2'",
        "[backend]\namqp_url = 'amqp://a:hunter2@b'",
        "tools.t = { allow = '>', http = { url = 'http://a?k=hunter2', headers = { role = 'hunter2' } } }",
        "[tools.t]\ncommand = ['a', '--key=hunter2', 1]",
    ] {
        let message = get_parse_error(&ensure_agent(text));
        assert!(!message.contains("hunter2") && !message.contains("4242"), "{message}");
    }
}

#[test]
fn the_json_schema_matches_the_loader() {
    let schema = Schema::from_json(Json::from_value(&Config::generate_json_schema())).unwrap();
    let validate = |text: &str| schema.validate_value(&Json::from_value(&text.parse::<toml::Table>().unwrap()));
    assert_eq!(validate(EVERYTHING), Ok(()));
    for invalid in ["", "agents.a.max_turn = 1", "agents.a.max_turns = 0", "agents.a = {}\ntools.t.approval = 'no'"] {
        assert!(validate(invalid).is_err(), "{invalid}");
    }
}
