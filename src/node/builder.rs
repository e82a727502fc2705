//! Configures and starts a [`Node`].

use super::{Node, NodeError, NodeOptions};
use schemars::JsonSchema;
use schemars::generate::SchemaSettings;
use serde::Serialize;
use serde::de::DeserializeOwned;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use turno_config::Config;
use turno_types::json::Json;
use turno_types::tool::{ToolDefinition, ToolError};
use turno_worker::providers::ModelProvider;
use turno_worker::tools::{CustomTools, FunctionTool, Tool};

const DEFAULT_CONFIG_PATH: &str = "turno.toml";

/// Collects the configuration, custom tools and model provider of a [`Node`]. Created by [`Node::builder`].
#[must_use = "call `start` to run the node"]
pub struct NodeBuilder {
    config_source: ConfigSource,
    options: NodeOptions,
    definitions: Vec<ToolDefinition>,
    tools: CustomTools,
    model_provider: Option<Arc<dyn ModelProvider>>,
}

enum ConfigSource {
    File(PathBuf),
    Text(String),
    Compiled(Arc<Config>),
}

impl Node {
    /// Returns a builder that, by default, reads `turno.toml` and runs a dispatcher and a worker, like `turno serve`.
    pub fn builder() -> NodeBuilder {
        NodeBuilder {
            config_source: ConfigSource::File(DEFAULT_CONFIG_PATH.into()),
            options: NodeOptions::default(),
            definitions: Vec::new(),
            tools: CustomTools::new(),
            model_provider: None,
        }
    }
}

impl NodeBuilder {
    /// Reads the configuration from `path`. Relative paths in it start at the file's directory.
    pub fn config_file(self, path: impl Into<PathBuf>) -> Self {
        Self { config_source: ConfigSource::File(path.into()), ..self }
    }

    /// Parses the configuration from TOML `text`. Relative paths in it start at the working directory.
    pub fn config_text(self, text: impl Into<String>) -> Self {
        Self { config_source: ConfigSource::Text(text.into()), ..self }
    }

    /// Uses a compiled configuration. Custom tools must have been passed to [`Config::parse_with_tools`].
    pub fn config(self, config: Arc<Config>) -> Self {
        Self { config_source: ConfigSource::Compiled(config), ..self }
    }

    /// Selects the roles that the node runs, and its port.
    pub fn options(self, options: NodeOptions) -> Self {
        Self { options, ..self }
    }

    /// Replaces the Claude API client that the `[model]` table configures.
    pub fn model_provider(self, provider: impl ModelProvider + 'static) -> Self {
        Self { model_provider: Some(Arc::new(provider)), ..self }
    }

    /// Registers `tool` under `definition.name`. Its future is dropped when the tool's `timeout` expires; that and a
    /// panic both count as an unknown outcome.
    ///
    /// ```
    /// use turno::{CallContext, Node, RawOutput, Tool, ToolError, async_trait, define_tool};
    ///
    /// #[derive(serde::Deserialize, schemars::JsonSchema)]
    /// struct Refund {
    ///     order_id: u64,
    /// }
    ///
    /// struct RefundTool;
    ///
    /// #[async_trait]
    /// impl Tool for RefundTool {
    ///     async fn execute_call(&self, call: &CallContext) -> Result<RawOutput, ToolError> {
    ///         let Refund { order_id } = call.parse_input()?;
    ///         Ok(format!("Refunded order {order_id} with key {}.", call.idempotency_key).into())
    ///     }
    /// }
    ///
    /// let builder = Node::builder().tool(define_tool::<Refund>("refund", "Refund an order."), RefundTool);
    /// ```
    pub fn tool(mut self, definition: ToolDefinition, tool: impl Tool + 'static) -> Self {
        self.tools.insert(definition.name.clone(), Arc::new(tool));
        self.definitions.push(definition);
        self
    }

    /// Registers an async `function` as [`Self::tool`] does, with a schema derived from `Input`. The model receives a
    /// string output as text, and any other as JSON.
    pub fn tool_fn<Input, Execution, Output>(
        self,
        name: &str,
        description: &str,
        function: impl Fn(Input) -> Execution + Send + Sync + 'static,
    ) -> Self
    where
        Input: DeserializeOwned + JsonSchema + Send + 'static,
        Execution: Future<Output = Result<Output, ToolError>> + Send,
        Output: Serialize,
    {
        self.tool(define_tool::<Input>(name, description), FunctionTool::<_, Input>::new(function))
    }

    /// Validates the configuration, opens the back end and starts the node on the current Tokio runtime.
    pub async fn start(self) -> Result<Node, NodeError> {
        for (index, ToolDefinition { name, .. }) in self.definitions.iter().enumerate() {
            if self.definitions[..index].iter().any(|earlier| earlier.name == *name) {
                return Err(NodeError::Config(format!("the custom tool `{name}` is registered twice")));
            }
        }
        let config = match self.config_source {
            ConfigSource::File(path) => Config::from_file_with_tools(&path, &self.definitions)?.into(),
            ConfigSource::Text(text) => {
                Config::parse_with_tools(&text, Path::new(DEFAULT_CONFIG_PATH), &self.definitions)?.into()
            }
            ConfigSource::Compiled(config) => config,
        };
        turno_config::http::install_tls_provider();
        Node::start_services(config, self.options, self.tools, self.model_provider).await
    }
}

/// Returns a definition whose input schema is derived from `Input`, which must be a struct with named fields. The doc
/// comments of the fields become descriptions for the model.
pub fn define_tool<Input: JsonSchema>(name: &str, description: &str) -> ToolDefinition {
    let mut settings = SchemaSettings::draft2020_12();
    settings.meta_schema = None;
    settings.inline_subschemas = true;
    let mut schema = settings.into_generator().into_root_schema_for::<Input>();
    // The schema is part of the agent's snapshot, which renaming the Rust type should not change.
    schema.remove("title");
    ToolDefinition { name: name.into(), description: description.into(), input_schema: Json::from_value(&schema) }
}
