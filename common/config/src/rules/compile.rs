//! Compiles the source of a rule to a CEL expression.

use super::error::RuleCompileError;
use super::number;
use super::scope::ReferencedPaths;
use cel::common::ast::{CallExpr, EntryExpr, Expr, LiteralValue, SourceInfo, operators};
use cel::{Env, IdedExpr, RuntimeOptions, extensions};
use indexmap::IndexSet;
use std::sync::{Arc, LazyLock};
use std::thread;

/// The total iterations of all loops in a rule. Unlike a timeout, a count gives the same result on every machine.
const MAX_ITERATIONS: u64 = 100_000;

/// Parsing and evaluation recurse, so these bound the stack.
const MAX_DEPTH: u16 = 32;
const MAX_LENGTH: usize = 8192;

/// Within those limits the parser can still overflow a default thread stack.
const PARSER_STACK_BYTES: usize = 32 << 20;

const TYPE_NAMES: &[&str] = &["bool", "bytes", "double", "int", "list", "map", "null_type", "string", "type", "uint"];

pub(crate) static CEL_ENVIRONMENT: LazyLock<Arc<Env>> = LazyLock::new(|| {
    let mut env = Env::stdlib();
    for extension in [extensions::strings, extensions::lists, extensions::sets, extensions::bindings] {
        env.add_extension(extension).expect("each is added once");
    }
    number::declare_overrides(&mut env);
    env.set_options(RuntimeOptions::default().with_max_iterations(MAX_ITERATIONS));
    env.into()
});

#[derive(Default)]
pub(crate) struct CompiledRule {
    pub source: SourceInfo,
    pub expression: IdedExpr,
    pub referenced_paths: ReferencedPaths,
    /// The keys of the rule's map literals, in source order, because CEL maps are unordered.
    pub literal_keys: IndexSet<String>,
}

impl CompiledRule {
    pub(crate) fn new(source: &str) -> Result<Self, RuleCompileError> {
        if source.len() > MAX_LENGTH {
            return Err(RuleCompileError::TooLong { max_length: MAX_LENGTH });
        }
        thread::scope(|scope| {
            let parser =
                thread::Builder::new().stack_size(PARSER_STACK_BYTES).spawn_scoped(scope, || Self::parse(source));
            let parser = parser.map_err(RuleCompileError::ThreadSpawn)?;
            parser.join().unwrap_or(Err(RuleCompileError::Unparsable))
        })
    }

    fn parse(source: &str) -> Result<Self, RuleCompileError> {
        let parser = CEL_ENVIRONMENT.parser().max_recursion_depth(MAX_DEPTH);
        let (mut expression, source) = parser.parse_with_source_info(source).map_err(|errors| {
            let Some(error) = errors.errors.first() else { return RuleCompileError::Unparsable };
            // The list of expected tokens is too long to help.
            let message = error.msg.split(" expecting {").next().unwrap_or_default().into();
            RuleCompileError::Syntax { line: error.pos.0, column: error.pos.1, message }
        })?;
        let mut compiled = Self { source, ..Self::default() };
        compiled.visit_node(&mut expression, &[], 0)?;
        Ok(Self { expression, ..compiled })
    }

    /// Records the referenced paths, and replaces CEL's arithmetic with the decimal overrides.
    fn visit_node(&mut self, node: &mut IdedExpr, loop_variables: &[&str], depth: u16) -> Result<(), RuleCompileError> {
        if depth > 2 * MAX_DEPTH {
            return Err(RuleCompileError::TooDeep);
        }
        if let Some(path) = extract_path(&node.expr, MAX_DEPTH) {
            if !loop_variables.contains(&path[0].as_str()) && !TYPE_NAMES.contains(&path[0].as_str()) {
                self.referenced_paths.0.insert(path);
            }
            return Ok(());
        }
        let children: Vec<&mut IdedExpr> = match &mut node.expr {
            Expr::Call(call) => {
                resolve_function(call)?;
                call.target.as_deref_mut().into_iter().chain(&mut call.args).collect()
            }
            Expr::Comprehension(comprehension) => {
                let variables =
                    [&comprehension.iter_var, &comprehension.accu_var].into_iter().chain(&comprehension.iter_var2);
                let inner_variables: Vec<_> =
                    variables.map(String::as_str).chain(loop_variables.iter().copied()).collect();
                for child in [&mut comprehension.loop_cond, &mut comprehension.loop_step, &mut comprehension.result] {
                    self.visit_node(child, &inner_variables, depth + 1)?;
                }
                vec![&mut comprehension.iter_range, &mut comprehension.accu_init]
            }
            Expr::List(list) => list.elements.iter_mut().collect(),
            Expr::Map(map) => {
                let mut children = Vec::new();
                for entry in &mut map.entries {
                    if let EntryExpr::MapEntry(entry) = &mut entry.expr {
                        self.literal_keys.extend(get_string_literal(&entry.key));
                        children.extend([&mut entry.key, &mut entry.value]);
                    }
                }
                children
            }
            Expr::Select(select) => vec![&mut select.operand],
            Expr::Literal(LiteralValue::Double(_) | LiteralValue::UInt(_)) => {
                return self.normalize_number_literal(node);
            }
            Expr::Literal(_) | Expr::Ident(_) => Vec::new(),
            Expr::Struct(_) | Expr::Unspecified => return Err(RuleCompileError::MessageLiteral),
        };
        children.into_iter().try_for_each(|child| self.visit_node(child, loop_variables, depth + 1))
    }

    /// Parses a number literal again from the source, because the CEL parser may have rounded it.
    fn normalize_number_literal(&self, node: &mut IdedExpr) -> Result<(), RuleCompileError> {
        let (is_negative, digits) = match &node.expr {
            Expr::Literal(LiteralValue::UInt(uint)) => (false, Some(uint.inner().to_string())),
            literal => (
                matches!(literal, Expr::Literal(LiteralValue::Double(double)) if *double.inner() < 0.0),
                self.source
                    .offset_for(node.id)
                    .and_then(|(first, last)| self.source.source.get(first as usize..=last as usize).map(String::from)),
            ),
        };
        let digits = format!("{}{}", if is_negative { "-" } else { "" }, digits.unwrap_or_default());
        match number::parse_number(&digits)
            .ok_or_else(|| RuleCompileError::InvalidNumber { literal: digits.clone() })?
        {
            cel::Value::Int(int) => node.expr = Expr::Literal(LiteralValue::Int(int.into())),
            cel::Value::Float(_) => {}
            _ => {
                let args = vec![IdedExpr { id: node.id, expr: Expr::Literal(LiteralValue::String(digits.into())) }];
                let mut call = CallExpr { func_name: "double".into(), target: None, args };
                resolve_function(&mut call)?;
                node.expr = Expr::Call(call);
            }
        }
        Ok(())
    }
}

fn resolve_function(call: &mut CallExpr) -> Result<(), RuleCompileError> {
    if let Some(Expr::Ident(namespace)) = call.target.as_ref().map(|target| &target.expr)
        && let qualified = format!("{namespace}.{}", call.func_name)
        && CEL_ENVIRONMENT.function(&qualified).is_some()
    {
        call.func_name = qualified;
        call.target = None;
    }
    let name = &call.func_name;
    if name.starts_with(char::is_alphabetic) && CEL_ENVIRONMENT.function(name).is_none() {
        return Err(RuleCompileError::UnknownFunction { name: name.clone() });
    }
    // The interpreter recognizes a loop's `list + [item]` by its operator, and appends without copying.
    let is_append = name == operators::ADD && call.args.iter().any(|arg| matches!(arg.expr, Expr::List(_)));
    if let Some(override_name) = number::get_override_name(name).filter(|_| !is_append) {
        call.func_name = override_name;
    }
    Ok(())
}

/// Returns `[a, b, c]` for `a.b['c']`, and `None` if `expr` is not a constant path.
fn extract_path(expr: &Expr, max_length: u16) -> Option<Vec<String>> {
    let (parent, name) = match expr {
        Expr::Ident(name) => return Some(vec![name.clone()]),
        Expr::Select(select) => (&*select.operand, select.field.clone()),
        Expr::Call(CallExpr { func_name, args, .. })
            if let [parent, key] = args.as_slice()
                && [operators::INDEX, operators::OPT_INDEX, operators::OPT_SELECT].contains(&func_name.as_str()) =>
        {
            (parent, get_string_literal(key)?)
        }
        _ => return None,
    };
    let mut path = extract_path(&parent.expr, max_length.checked_sub(1)?)?;
    path.push(name);
    Some(path)
}

fn get_string_literal(node: &IdedExpr) -> Option<String> {
    if let Expr::Literal(LiteralValue::String(text)) = &node.expr { Some(text.inner().into()) } else { None }
}
