//! Who asks for a change, and why.

use hyper::header::{HeaderMap, HeaderName, HeaderValue};
use percent_encoding::{NON_ALPHANUMERIC, percent_decode, utf8_percent_encode};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::record::Entry;

/// Whoever is behind a change, as records name them.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Actor {
    /// The uid of the process that asked.
    pub uid: u32,
    /// The person's own uid, if that is another, as under sudo.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub login_uid: Option<u32>,
    /// The person's name.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub user: Option<String>,
    /// The system that passed their request on, such as `webhook`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub via: Option<String>,
    /// The reason that they gave.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub justification: Option<String>,
}

/// What a client says of the person that it acts for. Only root is believed about who that is.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Claim {
    /// Their uid on this host.
    pub login_uid: Option<u32>,
    /// Their name.
    pub user: Option<String>,
    /// The system that passes their request on.
    pub via: Option<String>,
    /// Why they ask.
    pub reason: Option<String>,
}

impl Actor {
    /// The process with this `uid`, which has made `claim`. `login_uid` is that of its login session.
    /// The name of anyone but root is left for the caller to look up, unless the claim gives it.
    pub fn of(uid: u32, login_uid: Option<u32>, claim: Claim) -> Self {
        let is_believed = uid == 0 && (claim.login_uid.is_some() || claim.user.is_some());
        // A process that has no login session, such as a service's, can give itself anyone's.
        let login_uid = login_uid.filter(|_| uid == 0);
        let (login_uid, user) =
            if is_believed { (claim.login_uid, claim.user) } else { (login_uid, None) };
        Self {
            uid,
            login_uid: login_uid.filter(|&it| it != uid),
            user: user.or_else(|| (login_uid.unwrap_or(uid) == 0).then(|| "root".into())),
            via: claim.via.filter(|_| uid == 0),
            justification: claim.reason,
        }
    }

    /// Names the actor in a record. Without one, nobody asked: time passed, or a file changed.
    pub fn sign(actor: Option<&Self>, entry: Entry) -> Entry {
        let Some(Self { uid, login_uid, user, via, justification }) = actor.cloned() else {
            return entry;
        };
        Entry { uid: Some(uid), login_uid, user, via, justification, ..entry }
    }

    /// The name, or else the uid. It is not escaped.
    pub fn name(&self) -> String {
        self.user.clone().unwrap_or_else(|| format!("uid {}", self.login_uid.unwrap_or(self.uid)))
    }
}

impl Claim {
    /// The person who started this process, if they did so through sudo, doas or pkexec.
    pub fn of_this_process(reason: Option<String>) -> Self {
        let variable = |name| std::env::var(name).ok();
        let login_uid = variable("SUDO_UID").or_else(|| variable("PKEXEC_UID"));
        let user = variable("SUDO_USER").or_else(|| variable("DOAS_USER"));
        Self { login_uid: login_uid.and_then(|it| it.parse().ok()), user, via: None, reason }
    }

    /// The headers that carry it. Their values are percent-encoded UTF-8.
    pub fn to_headers(&self) -> HeaderMap {
        let login_uid = self.login_uid.map(|uid| uid.to_string());
        let values = [&login_uid, &self.user, &self.via, &self.reason];
        let header = |(name, value): (_, &Option<String>)| {
            let encoded = utf8_percent_encode(value.as_ref()?, NON_ALPHANUMERIC).to_string();
            Some((HeaderName::from_static(name), HeaderValue::try_from(encoded).ok()?))
        };
        HEADERS.into_iter().zip(values).filter_map(header).collect()
    }

    /// Reads those headers. An error is the name of one, and what is wrong with it.
    pub fn from_headers(headers: &HeaderMap) -> Result<Self, (&'static str, String)> {
        let [login_uid, user, via, reason] = HEADERS.map(|name| {
            let Some(value) = headers.get(name) else { return Ok(None) };
            let text = percent_decode(value.as_bytes()).decode_utf8_lossy();
            check_text(&text).map(|()| Some(text.into_owned())).map_err(|why| (name, why))
        });
        let login_uid = login_uid?.map(|uid| uid.parse()).transpose();
        let login_uid = login_uid.map_err(|_| (HEADERS[0], "it is not a number".into()))?;
        Ok(Self { login_uid, user: user?, via: via?, reason: reason? })
    }
}

/// Fails if a name or a reason is too long for a record.
pub fn check_text(text: &str) -> Result<(), String> {
    if text.len() > MAX_TEXT_BYTES {
        return Err(format!("it is longer than {MAX_TEXT_BYTES} bytes"));
    }
    Ok(())
}

const HEADERS: [&str; 4] = ["outgate-login-uid", "outgate-user", "outgate-via", "outgate-reason"];
/// A few sentences.
const MAX_TEXT_BYTES: usize = 1024;

#[cfg(test)]
mod tests {
    use super::*;

    fn claim() -> Claim {
        let [user, via, reason] = ["dev-1", "chat", "für\r\nx: 100%"].map(|it| Some(it.into()));
        Claim { login_uid: Some(1007), user, via, reason }
    }

    #[test]
    fn a_claim_survives_its_headers() {
        assert_eq!(Claim::from_headers(&claim().to_headers()), Ok(claim()));
    }

    #[test]
    fn only_root_is_believed_about_the_person() {
        let root = Actor::of(0, Some(61_005), claim());
        assert_eq!(
            (root.login_uid, root.name(), root.via),
            (Some(1007), "dev-1".into(), claim().via)
        );
        let other = Actor::of(61_001, None, claim());
        assert_eq!((other.login_uid, other.name(), &other.via), (None, "uid 61001".into(), &None));
        assert_eq!(other.justification, claim().reason);
    }

    #[test]
    fn roots_login_session_names_the_person_where_no_claim_does() {
        assert_eq!(Actor::of(0, Some(61_005), Claim::default()).name(), "uid 61005");
        assert_eq!(Actor::of(61_001, Some(61_005), claim()).login_uid, None);
        assert_eq!(Actor::of(0, None, Claim::default()).name(), "root");
    }
}
