//! The layout around every page (navigation and suspension notices), the error page and the sign-in form.

use super::format::*;
use super::session;
use crate::Dispatcher;
use crate::auth::Caller;
use crate::services::{Permission, Result, ServiceError};
use crate::transport::http::DispatcherState;
use askama::Template;
use axum::Extension;
use axum::extract::Request;
use axum::http::StatusCode;
use axum::middleware::Next;
use axum::response::{Html, IntoResponse, Response};
use turno_types::api::{Problem, Reason, Status};

/// The result of a page's handler, which [`wrap_in_layout`] renders.
#[derive(Clone)]
pub struct HtmlPage {
    title: String,
    body: String,
    /// The URL that the script polls. `None` for a static page.
    refresh_url: Option<String>,
}

impl HtmlPage {
    pub fn new(title: impl Into<String>, body: &impl Template) -> Result<Self> {
        Ok(Self { title: title.into(), body: body.render()?, refresh_url: None })
    }

    pub fn with_refresh_url(self, refresh_url: String) -> Result<Self> {
        Ok(Self { refresh_url: Some(refresh_url), ..self })
    }
}

impl IntoResponse for HtmlPage {
    fn into_response(self) -> Response {
        Extension(self).into_response()
    }
}

impl From<askama::Error> for ServiceError {
    fn from(error: askama::Error) -> Self {
        Self::Internal(format!("cannot render the page: {error}"))
    }
}

#[derive(Template)]
#[template(path = "layout.html")]
struct Layout<'a> {
    page: HtmlPage,
    path: &'a str,
    user: Option<&'a Caller>,
    status: Option<Status>,
}

#[derive(Template)]
#[template(path = "sign_in.html")]
struct SignInPage {
    has_users: bool,
}

#[derive(Template)]
#[template(path = "error.html")]
struct ErrorPage {
    problem: Problem,
}

pub async fn render_sign_in(dispatcher: DispatcherState) -> Result<Html<String>> {
    let page = HtmlPage::new("Sign in", &SignInPage { has_users: !dispatcher.config.users.is_empty() })?;
    Ok(Html(Layout { page, path: "", user: None, status: None }.render()?))
}

pub async fn wrap_in_layout(dispatcher: DispatcherState, mut request: Request, next: Next) -> Result<Response> {
    let path = request.uri().path().to_owned();
    let caller = match session::authenticate_session(&dispatcher, request.headers()).await {
        Ok(Some(caller)) => caller,
        // The form is served at the requested URL, so that signing in leads to the requested page.
        Ok(None) => return Ok((StatusCode::UNAUTHORIZED, render_sign_in(dispatcher).await?).into_response()),
        Err(error) => return render_layout(&dispatcher, &path, None, error.into_response()).await,
    };
    request.extensions_mut().insert(caller.clone());
    render_layout(&dispatcher, &path, Some(&caller), next.run(request).await).await
}

async fn render_layout(
    dispatcher: &Dispatcher,
    path: &str,
    caller: Option<&Caller>,
    mut response: Response,
) -> Result<Response> {
    let status_code = response.status();
    let page = match response.extensions_mut().remove::<HtmlPage>() {
        Some(page) => page,
        None if status_code.is_redirection() => return Ok(response),
        None => {
            let body = axum::body::to_bytes(response.into_body(), usize::MAX).await.unwrap_or_default();
            let problem: Problem =
                serde_json::from_slice(&body).map_err(|error| ServiceError::Internal(error.to_string()))?;
            HtmlPage::new(problem.title.clone(), &ErrorPage { problem })?
        }
    };
    let status = match caller {
        Some(caller) => dispatcher.cluster.get_cluster_status(caller).await.ok(),
        None => None,
    };
    let user_header = caller.map(|caller| [(session::USER_HEADER, session::encode_name(&caller.name))]);
    Ok((status_code, user_header, Html(Layout { page, path, user: caller, status }.render()?)).into_response())
}

impl Layout<'_> {
    /// Returns the path and name of each section that the user may view.
    fn list_sections(&self) -> Vec<(&'static str, &'static str)> {
        let all = [
            (Permission::ViewAll, "/", "Overview"),
            (Permission::ViewReviews, "/inbox", "Inbox"),
            (Permission::View, "/tasks", "Tasks"),
            (Permission::View, "/calls", "Calls"),
            (Permission::View, "/batches", "Batches"),
        ];
        let permitted = all
            .into_iter()
            .filter(|(permission, ..)| self.user.is_some_and(|caller| caller.has_permission(*permission)));
        permitted.map(|(_, path, name)| (path, name)).collect()
    }

    fn is_current_section(&self, section: &str) -> bool {
        self.path.strip_prefix(section).is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
    }

    fn count_open_reviews(&self) -> u32 {
        self.status.iter().flat_map(|status| status.requests.values()).sum()
    }
}
