//! What a request's headers and URL say about its body.

use super::{Unreadable, passes_for};

/// A request with its whole body.
#[derive(Clone, Copy, Default)]
pub struct Message<'a> {
    /// The method.
    pub method: &'a str,
    /// What follows the `?`.
    pub query: Option<&'a str>,
    /// The headers that [`Message::reads_header`] chooses, with their names in lower case.
    pub headers: &'a [(String, Vec<u8>)],
    /// The body, decompressed.
    pub bytes: &'a [u8],
    /// The server gets it compressed.
    pub is_compressed: bool,
}

impl Message<'_> {
    /// Whether a header of this name bears on what the body means.
    pub fn reads_header(name: &str) -> bool {
        name.starts_with("mcp") || matches!(name, "content-type" | "content_type" | "connection")
    }

    /// Refuses a content type under which a server could find something else in the same bytes.
    pub(super) fn check_type(&self) -> Result<(), Unreadable> {
        if self.bytes.is_empty() && !self.is_compressed {
            return Ok(());
        }
        // curl sends JSON as a form, and some servers take a body without a type for one. A proxy drops
        // a header that has a `_`, or that `Connection` lists.
        let mut may_be_form = self.headers.iter().all(|(name, _)| name != "content-type")
            || self.values("connection").any(|names| names.contains("content"));
        for kind in self.content_types() {
            let is_utf8 = |rest: &str| {
                let name = rest.trim_start_matches([' ', '=', '"']).split([';', '"', ' ']).next();
                matches!(name, Some("utf-8" | "utf8" | "us-ascii" | "iso-8859-1"))
            };
            if !kind.split("charset").skip(1).all(is_utf8) {
                return Err("its charset is not UTF-8".into());
            }
            if kind.contains("multipart") {
                return Err("it is multipart".into());
            }
            let has_type = kind.split([';', ',']).next().is_some_and(|it| it.contains('/'));
            may_be_form |= !has_type || kind.contains("urlencoded");
        }
        let fields = || self.bytes.split(|byte| b"&;".contains(byte)).skip(1);
        let is_name = |byte: &u8| byte.is_ascii_alphanumeric() || b"_-.[]%+ ".contains(byte);
        let is_assigned = |field: &[u8]| field.iter().find(|it| !is_name(it)) == Some(&b'=');
        // A server that ignores the encoding would find fields in the comment of a gzip stream.
        if may_be_form && (self.is_compressed || fields().any(is_assigned)) {
            return Err("it could be read as a form too; send it as application/json".into());
        }
        Ok(())
    }

    /// In lower case. CGI and its successors read `_` in a header's name as `-`.
    pub(super) fn content_types(&self) -> impl Iterator<Item = String> {
        self.values("content-type").chain(self.values("content_type"))
    }

    fn values(&self, header: &str) -> impl Iterator<Item = String> {
        let values = self.headers.iter().filter(move |(name, _)| name == header);
        values.map(|(_, value)| String::from_utf8_lossy(value).to_ascii_lowercase())
    }
}

/// Whether a parameter of this query could stand for the body's `key`. Rails and gRPC gateways merge
/// the two, and Rails has a body that is a list under `_json`.
pub(crate) fn sets_key(query: &str, key: &str) -> bool {
    let mut parameters = query.split(';').flat_map(|part| form_urlencoded::parse(part.as_bytes()));
    parameters.any(|(name, _)| stem(&name) == "_json" || passes_for(stem(&name), key))
}

/// Frameworks read the parameters `a[]`, `[a]` and `a.b` as parts of `a`.
pub(super) fn stem(name: &str) -> &str {
    name.split(['[', ']', '.', ' ', '\0']).find(|it| !it.is_empty()).unwrap_or_default()
}
