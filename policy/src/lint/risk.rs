//! Why allowing one name may let out more than its author thinks.

use serde::Serialize;
use unicode_security::{RestrictionLevel, RestrictionLevelDetection, skeleton};

use super::hosts::{DOH, SHARED_HOSTS, UPLOADS};
use crate::name::Hostname;

/// A known danger of allowing a name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Risk {
    /// Anyone with an account can send data there.
    Uploads,
    /// One name serves every customer's storage.
    SharedStorage,
    /// It answers DNS questions over HTTPS.
    Doh,
    /// Its Unicode form can be taken for another name.
    LookAlike,
}

/// What is known against a name. `None` does not mean that it is safe.
pub fn risk(name: &Hostname) -> Option<Risk> {
    let name = name.as_str();
    if look_alike(name).is_some() {
        return Some(Risk::LookAlike);
    }
    [Risk::Doh, Risk::SharedStorage, Risk::Uploads].into_iter().find(|risk| risk.lists(name))
}

impl Risk {
    /// A clause that can follow the name.
    pub fn message(self) -> &'static str {
        match self {
            Self::Uploads => "takes uploads from anyone with an account",
            Self::SharedStorage => "is shared storage, where a stranger can own the receiving end",
            Self::Doh => "answers DNS over HTTPS, which carries data past the policy",
            Self::LookAlike => "is a Unicode name that looks like another",
        }
    }

    pub(super) fn hosts(self) -> &'static [&'static str] {
        match self {
            Self::Uploads => UPLOADS,
            Self::SharedStorage => SHARED_HOSTS,
            Self::Doh => DOH,
            Self::LookAlike => &[],
        }
    }

    pub(super) fn lists(self, name: &str) -> bool {
        let listed = |host: &&str| match host.strip_prefix('.') {
            Some(domain) => name == domain || name.ends_with(host),
            None => name == *host,
        };
        self.hosts().iter().any(listed) || (self == Self::SharedStorage && is_regional_s3(name))
    }
}

/// The Unicode form of a name that mixes scripts, or that passes for ASCII without being so.
pub(super) fn look_alike(name: &str) -> Option<String> {
    if !name.contains("xn--") {
        return None;
    }
    let (unicode, _) = idna::domain_to_unicode(name);
    // Under a Cyrillic top-level domain, a Cyrillic word that happens to look Latin fools nobody.
    let under_ascii = unicode.rsplit('.').next().is_some_and(str::is_ascii);
    let deceives = |label: &str| {
        !label.check_restriction_level(RestrictionLevel::HighlyRestrictive)
            || (under_ascii && skeleton(label).all(|c| c.is_ascii()))
    };
    unicode.split('.').filter(|label| !label.is_ascii()).any(deceives).then_some(unicode)
}

/// `s3.eu-west-1.amazonaws.com` and the like, which take the bucket from the path.
fn is_regional_s3(name: &str) -> bool {
    name.strip_suffix(".amazonaws.com").is_some_and(|front| {
        let region = front.strip_prefix("s3.dualstack.").or(front.strip_prefix("s3."));
        region.or(front.strip_prefix("s3-")).is_some_and(|region| !region.contains('.'))
    })
}
