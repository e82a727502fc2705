//! A page's filters, which are stored in its query string.

use crate::services::{Result, ServiceError};
use crate::transport::http::QueryParams;
use axum::extract::FromRequestParts;
use axum::http::request::Parts;
use indexmap::IndexMap;
use serde::de::DeserializeOwned;
use utoipa::IntoParams;
use utoipa::openapi::path::ParameterIn;

/// The pagination cursor.
const CURSOR_PARAMETER: &str = "after";

#[derive(Clone, Default)]
pub struct Filters(IndexMap<String, String>);

impl<S: Send + Sync> FromRequestParts<S> for Filters {
    type Rejection = ServiceError;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self> {
        let QueryParams(mut pairs) = QueryParams::<IndexMap<String, String>>::from_request_parts(parts, state).await?;
        // A form also sends its empty fields, and the page size is fixed.
        pairs.retain(|name, value| !value.is_empty() && name != "limit");
        Ok(Self(pairs))
    }
}

impl Filters {
    /// Ignores the parameters that `T` lacks, which mail and chat programs add to links.
    pub fn parse<T: DeserializeOwned + IntoParams>(&self) -> Result<T> {
        let query = self.select_known::<T>().to_query_string();
        serde_urlencoded::from_str(&query)
            .map_err(|error| ServiceError::InvalidRequest(format!("a filter is invalid: {error}")))
    }

    /// Returns the filters that are fields of `T`.
    pub fn select_known<T: IntoParams>(&self) -> Self {
        let parameters = T::into_params(|| Some(ParameterIn::Query));
        let mut pairs = self.0.clone();
        pairs.retain(|name, _| parameters.iter().any(|parameter| parameter.name == *name));
        Self(pairs)
    }

    pub fn merge(mut self, other: Self) -> Self {
        self.0.extend(other.0);
        self
    }

    /// Empty if there is no such filter.
    pub fn get(&self, name: &str) -> &str {
        self.0.get(name).map_or("", String::as_str)
    }

    pub fn has_value(&self, name: &str, value: impl ToString) -> bool {
        let value = value.to_string();
        self.get(name) == value
    }

    /// Returns the filters without the cursor and with `name` set to `value`, or removed if `value` is empty.
    pub fn with_value(&self, name: &str, value: impl ToString) -> Self {
        let mut pairs = self.0.clone();
        pairs.shift_remove(CURSOR_PARAMETER);
        pairs.insert(name.into(), value.to_string());
        pairs.retain(|_, value| !value.is_empty());
        Self(pairs)
    }

    pub fn to_url(&self, path: &str) -> String {
        if self.0.is_empty() { path.into() } else { format!("{path}?{}", self.to_query_string()) }
    }

    /// The filters among these names that are set.
    pub fn list_active<'a>(&'a self, names: &[&'a str]) -> Vec<(&'a str, &'a str)> {
        names.iter().map(|name| (*name, self.get(name))).filter(|(_, value)| !value.is_empty()).collect()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    fn to_query_string(&self) -> String {
        serde_urlencoded::to_string(&self.0).expect("names and values are text")
    }
}
