//! What each role may do.

use super::{Result, ServiceError};
use crate::auth::Caller;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Permission {
    Submit,
    /// View the caller's own tasks and batches, or with `ViewAll` every user's.
    View,
    /// Pause, resume, cancel, retry and reply: on one's own, or with `Administer` on everybody's.
    Control,
    ViewReviews,
    Decide,
    ViewAll,
    Administer,
}

impl Permission {
    /// The roles that grant this permission, in addition to `admin`, which grants all.
    fn get_roles(self) -> &'static [&'static str] {
        match self {
            Self::Submit | Self::Control => &["submit"],
            Self::View => &["submit", "view"],
            Self::ViewReviews => &["approve", "view"],
            Self::Decide => &["approve"],
            Self::ViewAll => &["view"],
            Self::Administer => &[],
        }
    }
}

impl Caller {
    pub fn has_permission(&self, permission: Permission) -> bool {
        self.roles.iter().any(|role| role == "admin" || permission.get_roles().contains(&role.as_str()))
    }

    pub fn require_permission(&self, permission: Permission) -> Result<()> {
        if self.has_permission(permission) {
            return Ok(());
        }
        let roles = [permission.get_roles(), &["admin"]].concat().join(" or ");
        Err(ServiceError::Forbidden(format!("this needs the role {roles}, which {} does not have", self.name)))
    }

    pub fn can_view(&self, submitter: &str) -> bool {
        self.has_permission(Permission::ViewAll) || self.has_permission(Permission::View) && self.name == submitter
    }

    pub fn can_control(&self, submitter: &str) -> bool {
        self.has_permission(Permission::Administer)
            || self.has_permission(Permission::Control) && self.name == submitter
    }

    /// `submitter` is `None` if `id` does not exist. A caller who may not view it gets the same error.
    pub(super) fn authorize_access(
        &self,
        permission: Permission,
        id: impl std::fmt::Display,
        submitter: Option<&str>,
    ) -> Result<()> {
        self.require_permission(permission)?;
        match submitter.filter(|submitter| self.can_view(submitter)) {
            None => Err(ServiceError::NotFound(format!("there is no {id} that {} may see", self.name))),
            Some(submitter) if permission == Permission::Control && !self.can_control(submitter) => {
                Err(ServiceError::Forbidden(format!("{id} belongs to {submitter}, so this needs the role admin")))
            }
            Some(_) => Ok(()),
        }
    }
}
