//! `check`. It connects to each service directly, so that it works when no server can start.

use super::CommandContext;
use crate::error::{CliError, Result};
use crate::node::{self, NodeError};
use crate::view::{self, Table};
use console::style;
use futures_util::future::join_all;
use indexmap::IndexSet;
use serde::Serialize;
use std::fmt::Display;
use std::sync::Arc;
use turno_config::{ApprovalConfig, Config, OnExceeded, Secret, ToolConfig};
use turno_types::text::escape_hidden;
use turno_types::tool::Effect;
use turno_worker::providers::{self, ClaudeProvider};
use turno_worker::tools::{ToolExecutor, ToolRegistry};

/// Check the configuration and every connection, without calling any tool
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  turno check\n  turno check --config production.toml")]
pub struct CheckArgs;

#[derive(Serialize)]
struct CheckReport {
    findings: Vec<Finding>,
    agents: Vec<AgentSummary>,
}

#[derive(Serialize)]
struct Finding {
    subject: String,
    ok: bool,
    detail: String,
}

#[derive(Serialize)]
struct AgentSummary {
    name: String,
    model: String,
    tools: Vec<PolicySummary>,
}

#[derive(Serialize)]
struct PolicySummary {
    name: String,
    effect: Effect,
    has_rule: bool,
    approval: String,
    limits: Vec<String>,
}

impl CheckArgs {
    pub async fn run_command(self, context: &CommandContext) -> Result {
        let config = context.load_config()?;
        let (backend, models, (tools, agents)) =
            tokio::join!(check_backend(&config), check_models(&config), check_tools(&config));
        let loaded = Finding {
            subject: "config".into(),
            ok: true,
            detail: format!("{} is valid", context.get_config_path().display()),
        };
        let findings = [loaded, backend].into_iter().chain(models).chain(check_secrets(&config)).chain(tools).collect();
        let report = CheckReport { findings, agents };
        context.print_output(&report, report.format_text())?;
        match report.findings.iter().filter(|finding| !finding.ok).count() {
            0 => Ok(()),
            fault_count => Err(CliError::failed(format!("found {}", view::format_count(fault_count, "fault")))),
        }
    }
}

impl Finding {
    fn new(subject: impl Into<String>, result: std::result::Result<String, impl Display>) -> Self {
        match result {
            Ok(detail) => Self { subject: subject.into(), ok: true, detail },
            Err(error) => Self::from_error(subject, error),
        }
    }

    fn from_error(subject: impl Into<String>, error: impl Display) -> Self {
        Self { subject: subject.into(), ok: false, detail: error.to_string() }
    }
}

async fn check_backend(config: &Config) -> Finding {
    let directory = config.backend.data_dir.display();
    let result = match (node::connect_backend(config).await, &config.backend.cluster) {
        (Ok(_), Some(_)) => Ok("Redis and RabbitMQ answer".into()),
        (Ok(_), None) => Ok(format!("embedded, in {directory}")),
        (Err(NodeError::Locked), _) => Ok(format!("embedded, in {directory}, and in use")),
        (Err(error), _) => Err(error),
    };
    Finding::new("backend", result)
}

async fn check_models(config: &Config) -> Vec<Finding> {
    let provider = match ClaudeProvider::new(&config.model) {
        Ok(provider) => provider,
        Err(error) => return vec![Finding::from_error("model", error)],
    };
    let names: IndexSet<_> = config.agents.values().map(|agent| &agent.model).collect();
    join_all(names.into_iter().map(async |name| Finding::new("model", provider.check_model(name).await))).await
}

/// Resolves the secrets that no other check uses, and reports only failures.
fn check_secrets(config: &Config) -> impl Iterator<Item = Finding> {
    let tokens = config.users.iter().filter_map(|(name, user)| Some((format!("users.{name}"), user.token.as_ref()?)));
    let webhooks = config.webhooks.iter();
    let webhooks = webhooks
        .flat_map(|(name, webhook)| [&webhook.url, &webhook.secret].map(|secret| (format!("webhooks.{name}"), secret)));
    let check_secret =
        |(table, secret): (String, &Secret)| Some(Finding::from_error(table, secret.resolve_text().err()?));
    tokens.chain(webhooks).filter_map(check_secret)
}

async fn check_tools(config: &Arc<Config>) -> (Vec<Finding>, Vec<AgentSummary>) {
    let registry = ToolRegistry::new(config.clone());
    let mut findings = match &registry {
        Ok(registry) => {
            registry.check_tools().await.into_iter().map(|(table, result)| Finding::new(table, result)).collect()
        }
        Err(error) => vec![Finding::from_error("tools", error)],
    };
    // If the client cannot be built, `check_models` reports that.
    let provider = ClaudeProvider::new(&config.model).ok();
    let mut agents = Vec::new();
    for (name, agent) in &config.agents {
        // `SERVER/*` is expanded if its server responds. Otherwise a finding reports the error.
        let names = match &registry {
            Ok(registry) if let Ok(definitions) = registry.list_definitions(&agent.tools).await => {
                if let Some(provider) = &provider
                    && let Some(error) = provider
                        .find_request_error(providers::build_request_template(agent, &agent.model, &definitions))
                        .await
                {
                    findings.push(Finding::from_error(format!("agents.{name}"), error));
                }
                definitions.into_iter().map(|definition| definition.name).collect()
            }
            _ => agent.tools.clone(),
        };
        let tools = names
            .iter()
            .filter_map(|name| Some(PolicySummary::from_config(name, config.find_tool(Some(agent), name)?)))
            .collect();
        agents.push(AgentSummary { name: name.clone(), model: agent.model.clone(), tools });
    }
    if let Ok(registry) = registry {
        registry.close_servers().await;
    }
    (findings, agents)
}

impl PolicySummary {
    fn from_config(name: &str, tool: &ToolConfig) -> Self {
        let rates = tool.rate_limit.iter().map(|limit| {
            let label = limit.label.replace(&format!(" on {name}"), "");
            match limit.over {
                OnExceeded::Wait => label,
                OnExceeded::Deny => label + ", then deny",
                OnExceeded::Ask => label + ", then ask",
            }
        });
        let once = tool.once.iter().map(|rule| format!("once for each {}", rule.get_source()));
        let limits = rates
            .chain(once)
            .chain(tool.max_concurrent.map(|max_concurrent| format!("{max_concurrent} at a time")))
            .collect();
        let approval = tool.approval.as_ref().map_or("never".into(), describe_approval);
        Self { name: name.into(), effect: tool.effect, has_rule: tool.allow.is_some(), approval, limits }
    }

    /// A row for each limit.
    fn format_rows(&self) -> impl Iterator<Item = [String; 5]> {
        let mut limits = self.limits.iter().map(|limit| escape_hidden(limit).into_owned());
        let allow = if self.has_rule { "by rule" } else { "any" };
        let [name, approval] = [&self.name, &self.approval].map(|text| escape_hidden(text).into_owned());
        let first = [name, self.effect.to_string(), allow.into(), approval, limits.next().unwrap_or("none".into())];
        std::iter::once(first).chain(limits.map(|limit| ["".into(), "".into(), "".into(), "".into(), limit]))
    }
}

fn describe_approval(approval: &ApprovalConfig) -> String {
    let defaults = ApprovalConfig::default();
    let conditions = [
        Some(approval.when.as_ref().map_or("always".into(), |rule| format!("when {}", rule.get_source().trim()))),
        (approval.approvers != defaults.approvers).then(|| view::format_count(approval.approvers, "approver")),
        (approval.role != defaults.role).then(|| format!("role {}", approval.role)),
        approval.not_submitter.then(|| "not the submitter".into()),
    ];
    view::join_items(conditions.into_iter().flatten(), ", ")
}

impl CheckReport {
    fn format_text(&self) -> String {
        let width = self.findings.iter().map(|finding| finding.subject.len()).max().unwrap_or_default();
        let findings = self.findings.iter().map(|finding| {
            let status_label = if finding.ok { style("ok   ").green() } else { style("fault").red().bold() };
            let first = format!("{status_label}  {:width$}  ", escape_hidden(&finding.subject));
            view::wrap_with_indent(&first, &" ".repeat(console::measure_text_width(&first)), &finding.detail)
        });
        let agents = self.agents.iter().map(|agent| {
            let mut table = Table::new(["TOOL", "EFFECT", "ALLOW", "APPROVAL", "LIMITS"]);
            let table = table.format_page(agent.tools.iter().flat_map(PolicySummary::format_rows));
            format!(
                "\n{} {}\n{table}",
                view::format_bold(escape_hidden(&agent.name)),
                view::format_dim(escape_hidden(&agent.model))
            )
        });
        view::join_items(findings.chain(agents), "\n")
    }
}
