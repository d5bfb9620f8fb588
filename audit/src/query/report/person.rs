//! Who made a change, and the reason that they gave.

use super::html::{Html, html};
use crate::query::fields::Fields;
use crate::query::tally::shown;

/// Each part is empty if the record lacks it.
#[derive(Default)]
pub(super) struct Person {
    name: String,
    via: String,
    reason: String,
}

impl Person {
    pub(super) fn of(fields: &Fields<'_>) -> Self {
        let name = match fields.login_uid.or(fields.uid) {
            Some(uid) if fields.user.is_empty() => format!("uid {uid}"),
            _ => shown(&fields.user),
        };
        Self { name, via: shown(&fields.via), reason: shown(&fields.justification) }
    }

    pub(super) fn cell(&self) -> Html {
        let via = (!self.via.is_empty()).then(|| html!(" <mark>{}</mark>", &self.via));
        let reason = (!self.reason.is_empty()).then(|| html!("<small>{}</small>", &self.reason));
        html!("{}{}{}", &self.name, via.unwrap_or_default(), reason.unwrap_or_default())
    }
}
