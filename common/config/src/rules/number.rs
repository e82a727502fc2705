//! Numbers in rules: one type with decimal arithmetic, in place of CEL's three types and binary floating point.
//!
//! Each number has exactly one representation, so CEL's own `==` and `in` are exact. An integer that fits is an `int`.
//! A fraction that round-trips through a double is a `double`. Any other is a [`BigNumber`].

use super::error::PrecisionError;
use cel::common::ast::operators;
use cel::common::types::{CelBool, CelDouble, CelInt, CelString, CelUInt, DYN_TYPE, Kind};
use cel::common::value::{CowVal, Val};
use cel::objects::Opaque;
use cel::{Env, ExecutionError, Value};
use rust_decimal::Decimal;
use std::cmp::Ordering;
use std::sync::Arc;

/// The significant digits kept of a non-terminating quotient.
const QUOTIENT_DIGITS: u32 = 18;

/// A number as sign, digits and a power of ten, with no zero at either end of the digits.
#[derive(Debug, PartialEq, Eq)]
struct BigNumber {
    is_negative: bool,
    digits: String,
    exponent: i64,
}

impl Opaque for BigNumber {
    fn runtime_type_name(&self) -> &str {
        "number"
    }
}

impl BigNumber {
    fn parse(text: &str) -> Option<Self> {
        let (mantissa, exponent) = text.split_once(['e', 'E']).unwrap_or((text, "0"));
        let unsigned = mantissa.strip_prefix(['-', '+']).unwrap_or(mantissa);
        let (integer, fraction) = unsigned.split_once('.').unwrap_or((unsigned, ""));
        let digits = [integer, fraction].concat();
        if digits.is_empty() || !digits.bytes().all(|byte| byte.is_ascii_digit()) {
            return None;
        }
        let zero_count = digits.len() - digits.trim_end_matches('0').len();
        let exponent = i64::from(exponent.parse::<i32>().ok()?) + zero_count as i64 - fraction.len() as i64;
        Some(match digits.trim_matches('0') {
            "" => Self { is_negative: false, digits: "0".into(), exponent: 0 },
            digits => Self { is_negative: text.starts_with('-'), digits: digits.into(), exponent },
        })
    }

    fn to_decimal(&self) -> Option<Decimal> {
        let shift = 10i128.checked_pow(self.exponent.max(0).try_into().ok()?)?;
        let magnitude = self.digits.parse::<i128>().ok()?.checked_mul(shift)?;
        let scale = (-self.exponent).max(0).try_into().ok()?;
        Decimal::try_from_i128_with_scale(if self.is_negative { -magnitude } else { magnitude }, scale).ok()
    }

    fn to_text(&self) -> String {
        let sign = if self.is_negative { "-" } else { "" };
        match (self.to_decimal(), self.exponent) {
            (Some(decimal), _) => decimal.to_string(),
            (None, zero_count @ 0..=64) => format!("{sign}{}{}", self.digits, "0".repeat(zero_count as usize)),
            (None, exponent) => format!("{sign}{}e{exponent}", self.digits),
        }
    }
}

pub(crate) fn parse_number(text: &str) -> Option<Value> {
    if let Ok(int) = text.parse() {
        return Some(Value::Int(int));
    }
    let big_number = BigNumber::parse(text)?;
    let native = match big_number.to_decimal() {
        Some(integer) if integer.is_integer() => i64::try_from(integer).ok().map(Value::Int),
        Some(_) => {
            let round_trips = |double: &f64| BigNumber::parse(&double.to_string()).as_ref() == Some(&big_number);
            text.parse().ok().filter(round_trips).map(Value::Float)
        }
        None => None,
    };
    Some(native.unwrap_or_else(|| Value::Opaque(Arc::new(big_number))))
}

/// Formats a number in decimal notation. Returns `None` for any other value.
pub(crate) fn format_number(value: &Value) -> Option<String> {
    match value {
        Value::Int(int) => Some(int.to_string()),
        Value::UInt(uint) => Some(uint.to_string()),
        Value::Float(double) => Some(double.to_string()),
        Value::Opaque(opaque) => opaque.downcast_ref::<BigNumber>().map(BigNumber::to_text),
        _ => None,
    }
}

pub(crate) fn parse_decimal(digits: &str) -> Result<Decimal, PrecisionError> {
    BigNumber::parse(digits).and_then(|big_number| big_number.to_decimal()).ok_or(PrecisionError)
}

/// Returns the name of the override that replaces the CEL function `function`, if there is one.
pub(crate) fn get_override_name(function: &str) -> Option<String> {
    let is_overridden = BINARY_OVERRIDES.iter().chain(UNARY_OVERRIDES).any(|(name, _)| *name == function);
    is_overridden.then(|| format!("@{function}"))
}

pub(crate) fn declare_overrides(env: &mut Env) {
    for (arity, functions) in [(2, BINARY_OVERRIDES), (1, UNARY_OVERRIDES)] {
        for (name, function) in functions {
            let name = format!("@{name}");
            let arguments: Vec<_> = (0..arity).map(|_| DYN_TYPE).collect();
            env.add_overload(&name, &name, arguments, *function).expect("each is declared once");
        }
    }
}

type FunctionTable = &'static [(&'static str, cel::common::functions::Function)];
type FunctionResult<'b, 'v> = Result<CowVal<'b, 'v>, ExecutionError>;

const BINARY_OVERRIDES: FunctionTable = &[
    (operators::LESS, |args| compare_operands(&args, Ordering::is_lt)),
    (operators::LESS_EQUALS, |args| compare_operands(&args, Ordering::is_le)),
    (operators::GREATER, |args| compare_operands(&args, Ordering::is_gt)),
    (operators::GREATER_EQUALS, |args| compare_operands(&args, Ordering::is_ge)),
    (operators::ADD, |args| apply_operator(&args, "add", add_exact, |a, b| Some(a.as_adder()?.add(b)))),
    (operators::SUBSTRACT, |args| {
        apply_operator(&args, "subtract", |a, b| add_exact(a, -b), |a, b| Some(a.as_subtractor()?.sub(b)))
    }),
    (operators::MULTIPLY, |args| apply_operator(&args, "multiply", multiply_exact, |_, _| None)),
    (operators::DIVIDE, |args| apply_operator(&args, "divide", divide_decimal, |_, _| None)),
    (operators::MODULO, |args| apply_operator(&args, "divide", Decimal::checked_rem, |_, _| None)),
];

const UNARY_OVERRIDES: FunctionTable = &[
    (operators::NEGATE, |args| match parse_operand(&*args[0])? {
        Some(number) => parse_result(&(-number).to_string()),
        None => Ok(args[0].as_negator().ok_or_else(|| build_error("only a number can be negated"))?.negate()?.into()),
    }),
    ("double", |args| match args[0].downcast_ref::<CelString>() {
        Some(text) => parse_result(text.inner().trim()),
        None => parse_result(&format_operand(&*args[0]).unwrap_or_default()),
    }),
];

fn build_error(message: impl ToString) -> ExecutionError {
    ExecutionError::function_error("", message)
}

fn build_mismatch_error(verb: &str, args: &[CowVal]) -> ExecutionError {
    build_error(format!("cannot {verb} {} and {}", args[0].get_type().name(), args[1].get_type().name()))
}

fn parse_result<'b, 'v>(digits: &str) -> FunctionResult<'b, 'v> {
    let number = parse_number(digits).ok_or_else(|| build_error(format!("{digits:?} is not a number")))?;
    Ok(CowVal::Owned(Box::<dyn Val>::try_from(number)?))
}

fn format_operand(value: &dyn Val) -> Option<String> {
    (value.downcast_ref::<CelInt>().map(|int| int.inner().to_string()))
        .or_else(|| value.downcast_ref::<CelUInt>().map(|uint| uint.inner().to_string()))
        .or_else(|| value.downcast_ref::<CelDouble>().map(|double| double.inner().to_string()))
        .or_else(|| (value.get_type().kind() == Kind::Opaque).then(|| format_number(&value.try_into().ok()?))?)
}

fn parse_operand(value: &dyn Val) -> Result<Option<Decimal>, ExecutionError> {
    match value.downcast_ref::<CelInt>() {
        Some(int) => Ok(Some((*int.inner()).into())),
        None => format_operand(value).map(|digits| parse_decimal(&digits).map_err(build_error)).transpose(),
    }
}

fn compare_operands<'b, 'v>(args: &[CowVal<'b, 'v>], predicate: fn(Ordering) -> bool) -> FunctionResult<'b, 'v> {
    let order = match (parse_operand(&*args[0])?, parse_operand(&*args[1])?) {
        (Some(a), Some(b)) => Some(a.cmp(&b)),
        _ => args[0].as_comparer().and_then(|a| a.compare(&*args[1]).ok()),
    };
    Ok(CowVal::owned(CelBool::from(predicate(order.ok_or_else(|| build_mismatch_error("compare", args))?))))
}

/// Applies `decimal_operator` to two numbers, and `cel_operator` to strings, lists, timestamps and durations.
fn apply_operator<'b, 'v>(
    args: &[CowVal<'b, 'v>],
    verb: &str,
    decimal_operator: fn(Decimal, Decimal) -> Option<Decimal>,
    cel_operator: for<'a> fn(&'a (dyn Val + 'v), &(dyn Val + 'v)) -> Option<FunctionResult<'a, 'v>>,
) -> FunctionResult<'b, 'v> {
    match (parse_operand(&*args[0])?, parse_operand(&*args[1])?) {
        (Some(a), Some(b)) => match decimal_operator(a, b) {
            Some(number) => parse_result(&number.to_string()),
            None => Err(build_error(format!("cannot {verb} {a} and {b} exactly"))),
        },
        _ => match cel_operator(&*args[0], &*args[1]) {
            Some(Ok(value)) => Ok(value.into_owned().into()),
            _ => Err(build_mismatch_error(verb, args)),
        },
    }
}

// `Decimal` silently rounds a result with too many digits. A reduced scale is the only evidence, so these check it.

fn add_exact(a: Decimal, b: Decimal) -> Option<Decimal> {
    a.checked_add(b).filter(|sum| sum.is_zero() || sum.scale() == a.scale().max(b.scale()))
}

fn multiply_exact(a: Decimal, b: Decimal) -> Option<Decimal> {
    a.checked_mul(b).filter(|product| a.is_zero() || b.is_zero() || product.scale() == a.scale() + b.scale())
}

fn divide_decimal(a: Decimal, b: Decimal) -> Option<Decimal> {
    let quotient = a.checked_div(b)?.normalize();
    if multiply_exact(quotient, b) == Some(a) {
        return Some(quotient);
    }
    let excess_digits = quotient.mantissa().unsigned_abs().checked_ilog10()?.saturating_sub(QUOTIENT_DIGITS - 1);
    Some(quotient.round_dp(quotient.scale().checked_sub(excess_digits)?))
}
