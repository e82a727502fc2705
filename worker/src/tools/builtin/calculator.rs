//! Arithmetic on exact fractions.

use crate::tools::call::CallContext;
use crate::tools::output::RawOutput;
use crate::tools::tool::{RegisteredTool, Tool};
use async_trait::async_trait;
use num_bigint::BigInt;
use num_rational::BigRational;
use num_traits::{Signed, ToPrimitive, Zero};
use serde::Deserialize;
use turno_types::tool::{ToolError, ToolErrorKind};

const MAX_LENGTH: usize = 2000;
const MAX_DEPTH: usize = 100;
/// The maximum size of a numerator or a denominator: about 600 digits.
const MAX_BITS: u64 = 2048;
/// For a fraction that has no exact decimal form.
const ROUNDED_DECIMAL_PLACES: u32 = 20;

#[derive(Debug, PartialEq, thiserror::Error)]
enum ExpressionError {
    #[error("the expression is longer than {MAX_LENGTH} bytes")]
    TooLong,
    #[error("the expression is nested more than {MAX_DEPTH} deep")]
    TooDeep,
    #[error("the expression ends too early")]
    UnexpectedEnd,
    #[error("cannot read {rest:?}; use only numbers such as 1234.5, + - * / ^ and parentheses")]
    UnexpectedText { rest: String },
    #[error("division by zero")]
    DivisionByZero,
    #[error("an exponent must be a whole number")]
    FractionalExponent,
    #[error("a number in this calculation needs more than 600 digits")]
    TooLarge,
}

pub struct CalculatorTool;

#[async_trait]
impl Tool for CalculatorTool {
    async fn execute_call(&self, call: &CallContext) -> Result<RawOutput, ToolError> {
        #[derive(Deserialize)]
        struct Input {
            expression: String,
        }
        let Input { expression } = call.parse_input()?;
        call.check_send_deadline()?;
        evaluate_expression(&expression)
            .map(RawOutput::from)
            .map_err(|error| ToolErrorKind::Rejected.with_message(error))
    }
}

impl RegisteredTool for CalculatorTool {}

fn evaluate_expression(expression: &str) -> Result<String, ExpressionError> {
    if expression.len() > MAX_LENGTH {
        return Err(ExpressionError::TooLong);
    }
    let mut parser = Parser { rest: expression, depth: 0 };
    let value = parser.parse_sum()?;
    if parser.rest.trim().is_empty() { Ok(format_decimal(&value)) } else { Err(parser.build_syntax_error()) }
}

type ValueResult = Result<BigRational, ExpressionError>;

struct Parser<'a> {
    rest: &'a str,
    depth: usize,
}

impl Parser<'_> {
    fn parse_sum(&mut self) -> ValueResult {
        let mut value = self.parse_product()?;
        loop {
            value = check_size(if self.consume_token(&["+"]) {
                value + self.parse_product()?
            } else if self.consume_token(&["-", "−"]) {
                value - self.parse_product()?
            } else {
                return Ok(value);
            })?;
        }
    }

    fn parse_product(&mut self) -> ValueResult {
        let mut value = self.parse_signed()?;
        loop {
            value = check_size(if self.consume_token(&["*", "×"]) {
                value * self.parse_signed()?
            } else if self.consume_token(&["/", "÷"]) {
                value * compute_reciprocal(self.parse_signed()?)?
            } else {
                return Ok(value);
            })?;
        }
    }

    /// Enforces `MAX_DEPTH`, since every recursion passes through here.
    fn parse_signed(&mut self) -> ValueResult {
        self.depth += 1;
        if self.depth > MAX_DEPTH {
            return Err(ExpressionError::TooDeep);
        }
        let value = if self.consume_token(&["-", "−"]) {
            -self.parse_signed()?
        } else if self.consume_token(&["+"]) {
            self.parse_signed()?
        } else {
            let base = self.parse_atom()?;
            if self.consume_token(&["^", "**"]) { compute_power(base, self.parse_signed()?)? } else { base }
        };
        self.depth -= 1;
        Ok(value)
    }

    fn parse_atom(&mut self) -> ValueResult {
        if self.consume_token(&["("]) {
            let value = self.parse_sum()?;
            return if self.consume_token(&[")"]) { Ok(value) } else { Err(self.build_syntax_error()) };
        }
        let after = self.rest.trim_start_matches(|c: char| c.is_ascii_digit() || c == '.');
        let number = &self.rest[..self.rest.len() - after.len()];
        let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
        let digits = [whole, fraction].concat().parse().map_err(|_| self.build_syntax_error())?;
        self.rest = after;
        check_size(BigRational::new(digits, BigInt::from(10).pow(fraction.len() as u32)))
    }

    fn consume_token(&mut self, spellings: &[&str]) -> bool {
        self.rest = self.rest.trim_start();
        let after = spellings.iter().find_map(|spelling| self.rest.strip_prefix(spelling));
        self.rest = after.unwrap_or(self.rest);
        after.is_some()
    }

    fn build_syntax_error(&self) -> ExpressionError {
        match self.rest.trim() {
            "" => ExpressionError::UnexpectedEnd,
            rest => ExpressionError::UnexpectedText { rest: rest.into() },
        }
    }
}

fn compute_reciprocal(value: BigRational) -> ValueResult {
    if value.is_zero() { Err(ExpressionError::DivisionByZero) } else { Ok(value.recip()) }
}

fn compute_power(base: BigRational, exponent: BigRational) -> ValueResult {
    if !exponent.is_integer() {
        return Err(ExpressionError::FractionalExponent);
    }
    let base = if exponent.is_negative() { compute_reciprocal(base)? } else { base };
    let exponent =
        exponent.abs().to_u16().filter(|exponent| (count_bits(&base) - 1) * u64::from(*exponent) <= MAX_BITS);
    check_size(base.pow(exponent.ok_or(ExpressionError::TooLarge)?.into()))
}

fn count_bits(value: &BigRational) -> u64 {
    value.numer().bits().max(value.denom().bits())
}

fn check_size(value: BigRational) -> ValueResult {
    if count_bits(&value) <= MAX_BITS { Ok(value) } else { Err(ExpressionError::TooLarge) }
}

fn format_decimal(value: &BigRational) -> String {
    let scale = |places| BigInt::from(10).pow(places);
    // A denominator made of twos and fives has fewer of either than it has bits.
    let max_places = value.denom().bits() as u32;
    let is_exact = (scale(max_places) % value.denom()).is_zero();
    let places = if is_exact { max_places } else { ROUNDED_DECIMAL_PLACES };
    let digits = (value.abs() * scale(places)).round().to_integer().to_string();
    let digits = format!("{digits:0>width$}", width = places as usize + 1);
    let (whole, fraction) = digits.split_at(digits.len() - places as usize);
    let sign = if value.is_negative() { "-" } else { "" };
    let number = format!("{sign}{whole}.{fraction}");
    if is_exact {
        number.trim_end_matches('0').trim_end_matches('.').into()
    } else {
        format!("{number} (rounded from {value})")
    }
}

#[cfg(test)]
mod tests {
    use super::evaluate_expression;

    #[test]
    fn arithmetic_is_exact() {
        for (expression, result) in [
            ("899 * 1.21", "1087.79"),
            ("0.1 + 0.2", "0.3"),
            ("1 / 3 * 3", "1"),
            ("100 - 100", "0"),
            ("10 * 10", "100"),
            ("2 + 3 * 4 - 6 / 4", "12.5"),
            ("-2^2", "-4"),
            ("2**3^2", "512"),
            ("2 ^ -3", "0.125"),
            (" (.5 − 1.) × 3 ÷ 100 ", "-0.015"),
            ("99999999999999999999999999999 + 1.01", "100000000000000000000000000000.01"),
            ("-2/3", "-0.66666666666666666667 (rounded from -2/3)"),
        ] {
            assert_eq!(evaluate_expression(expression).as_deref(), Ok(result), "{expression}");
        }
    }

    #[test]
    fn invalid_expressions_are_rejected_with_a_reason() {
        for (expression, reason) in [
            ("", "ends too early"),
            ("(1 + 2", "ends too early"),
            ("1,000 + 1", "cannot read \",000 + 1\""),
            ("1 000", "cannot read"),
            ("1.2.3", "cannot read"),
            ("5 kg", "cannot read"),
            ("pi", "cannot read"),
            ("2d6", "cannot read"),
            ("899 + 21%", "cannot read"),
            ("1 / (2 - 2)", "division by zero"),
            ("0 ^ -1", "division by zero"),
            ("2 ^ 0.5", "whole number"),
            ("9^9^9^9", "600 digits"),
            (&"(".repeat(500), "nested"),
            (&"1+".repeat(2000), "longer"),
        ] {
            assert!(evaluate_expression(expression).unwrap_err().to_string().contains(reason), "{expression}");
        }
    }
}
