//! The `money` template filter.

use super::to_json;
use crate::rules::number;
use minijinja::{Error, ErrorKind, Value};

const DEFAULT_DECIMALS: usize = 2;
const MAX_DECIMALS: usize = 18;

/// Formats a number, or a string that holds one, with at least `decimals` digits after the point: 49.9 as `49.90`.
///
/// It never rounds, because an approver must read the amount that will be sent.
pub(crate) fn format_money(value: &Value, decimals: Option<usize>) -> Result<String, Error> {
    let to_error = |message: String| Error::new(ErrorKind::InvalidOperation, message);
    let decimals = decimals.unwrap_or(DEFAULT_DECIMALS);
    if decimals > MAX_DECIMALS {
        return Err(to_error(format!("`money` takes at most {MAX_DECIMALS} decimals, not {decimals}")));
    }
    let digits = match value.as_str() {
        Some(text) => text.trim().to_owned(),
        None => to_json(value)?.to_string(),
    };
    let amount = number::parse_decimal(&digits)
        .map_err(|_| to_error(format!("`money` needs a number of at most 28 digits; found this {}", value.kind())))?
        .to_string();
    let (integer, fraction) = amount.split_once('.').unwrap_or((&amount, ""));
    let separator = if decimals == 0 && fraction.is_empty() { "" } else { "." };
    Ok(format!("{integer}{separator}{fraction:0<decimals$}"))
}

#[cfg(test)]
mod tests {
    use super::super::JINJA_ENVIRONMENT;

    fn render_expression(expression: &str) -> Result<String, minijinja::Error> {
        JINJA_ENVIRONMENT.render_str(&format!("{{{{ {expression} }}}}"), ())
    }

    #[test]
    fn amounts_are_padded_and_never_rounded() {
        for (expression, expected) in [
            ("49.9 | money", "49.90"),
            ("80 | money", "80.00"),
            ("-0.5 | money", "-0.50"),
            ("49.999 | money", "49.999"),
            ("(0.1 + 0.2) | money", "0.30"),
            ("' 12.500 ' | money", "12.50"),
            ("9007199254740993 | money", "9007199254740993.00"),
            ("1200 | money(0)", "1200"),
            ("1.5 | money(3)", "1.500"),
        ] {
            assert_eq!(render_expression(expression).unwrap(), expected, "{expression}");
        }
    }

    #[test]
    fn other_values_are_errors() {
        for expression in ["'ten' | money", "none | money", "[1] | money", "1 | money(99)"] {
            assert!(render_expression(expression).unwrap_err().to_string().contains("`money`"), "{expression}");
        }
    }
}
