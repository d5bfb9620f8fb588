//! The ways in which servers may read one request.
//!
//! They differ in what they decode and tidy, and in which order, so no single normal form is safe:
//! `/open/a%2Fb/../../shut` stays inside `/open` only for a server that decodes first.

use std::borrow::Cow;

use smallvec::{SmallVec, smallvec};

use super::Request;

/// Every method and path that a request may be taken for. The first of each is what was sent.
pub(crate) struct Readings<'a> {
    methods: SmallVec<[Cow<'a, str>; 1]>,
    paths: SmallVec<[Cow<'a, [u8]>; 1]>,
    pub(crate) query: Option<&'a str>,
}

impl<'a> Readings<'a> {
    /// `None` if the path is none, or the request can be read in too many ways.
    pub(crate) fn of(request: &Request<'a>) -> Option<Self> {
        Some(Self { methods: methods(request)?, paths: paths(request.path)?, query: request.query })
    }

    /// Each method with each path.
    pub(crate) fn iter(&self) -> impl Iterator<Item = (&str, &[u8])> {
        let with_paths = |method| self.paths.iter().map(move |path| (method, &**path));
        self.methods.iter().map(|method| &**method).flat_map(with_paths)
    }
}

/// A path as most servers resolve it: without needless escapes, doubled slashes or dot segments.
pub fn normal_path(path: &[u8]) -> Cow<'_, [u8]> {
    let is_odd = |pair: &[u8]| matches!(pair, b"//" | b"/." | [b'%', _]);
    if !path.starts_with(b"/") || !path.windows(2).any(is_odd) {
        return path.into();
    }
    let is_unreserved = |byte: u8| byte.is_ascii_alphanumeric() || b"-._~".contains(&byte);
    resolve_dots(&merge_slashes(&decode_if(path, is_unreserved))).into()
}

/// A path as a server resolves it that takes every step that any is known to take.
pub fn lenient_path(path: &[u8]) -> Vec<u8> {
    STEPS.iter().fold(path.to_vec(), |path, step| step(&path))
}

/// Gives `%2f` and `%2F` one spelling.
pub(super) fn upper_escapes(path: &[u8]) -> Vec<u8> {
    let mut path = path.to_vec();
    for at in 0..path.len() {
        if escaped(&path[at..]).is_some() {
            path[at..at + 3].make_ascii_uppercase();
        }
    }
    path
}

pub(super) fn decode(path: &[u8]) -> Vec<u8> {
    decode_if(path, |_| true)
}

pub(super) fn decode_within_segments(path: &[u8]) -> Vec<u8> {
    decode_if(path, |byte| !b"/\\%".contains(&byte))
}

fn methods<'a>(request: &Request<'a>) -> Option<SmallVec<[Cow<'a, str>; 1]>> {
    // Several web frameworks take an override from the query as well.
    let pairs = request.query.into_iter().flat_map(|query| query.split(['&', ';']));
    let in_query = pairs
        .filter_map(|pair| pair.split_once('='))
        .filter(|(key, _)| {
            key.len() <= 3 * OVERRIDE_KEY.len() && decode(key.as_bytes()) == OVERRIDE_KEY
        })
        .map(|(_, value)| String::from_utf8_lossy(&decode(value.as_bytes())).into_owned());
    let in_headers = request.overrides.iter().flat_map(|value| value.split(',')).map(str::to_owned);
    let mut methods: SmallVec<_> = smallvec![Cow::Borrowed(request.method)];
    for method in in_headers.chain(in_query) {
        let method = Cow::<str>::Owned(method.trim().to_ascii_uppercase());
        if !method.is_empty() && !methods.contains(&method) {
            methods.push(method);
        }
        if methods.len() > MAX_METHODS {
            return None;
        }
    }
    Some(methods)
}

fn paths(raw: &str) -> Option<SmallVec<[Cow<'_, [u8]>; 1]>> {
    if !raw.starts_with('/') || raw.contains(['?', '#']) || raw.len() > MAX_PATH_BYTES {
        return None;
    }
    if !raw.contains(['%', ';', '\\', '\0']) && !raw.contains("//") && !raw.contains("/.") {
        return Some(smallvec![Cow::Borrowed(raw.as_bytes())]);
    }
    let mut paths: SmallVec<[Cow<[u8]>; 1]> = smallvec![upper_escapes(raw.as_bytes()).into()];
    // A server may take each step or leave it out.
    for step in STEPS {
        for at in 0..paths.len() {
            let next = Cow::Owned(step(&paths[at]));
            if !paths.contains(&next) {
                paths.push(next);
            }
        }
        if paths.len() > MAX_PATHS {
            return None;
        }
    }
    Some(paths)
}

/// The byte that a leading `%XX` stands for.
fn escaped(text: &[u8]) -> Option<u8> {
    let [b'%', high, low, ..] = *text else { return None };
    let digit = |byte| char::from(byte).to_digit(16);
    u8::try_from(digit(high)? * 16 + digit(low)?).ok()
}

fn decode_if(mut path: &[u8], is_decoded: impl Fn(u8) -> bool) -> Vec<u8> {
    let mut decoded = Vec::with_capacity(path.len());
    while let Some(&first) = path.first() {
        let byte = escaped(path).filter(|&byte| is_decoded(byte));
        decoded.push(byte.unwrap_or(first));
        path = &path[if byte.is_some() { 3 } else { 1 }..];
    }
    decoded
}

fn drop_parameters(path: &[u8]) -> Vec<u8> {
    let segments = path.split(|&byte| byte == b'/').map(|segment| before(segment, b';'));
    Vec::from_iter(segments).join(&b'/')
}

fn end_at_nul(path: &[u8]) -> Vec<u8> {
    before(path, 0).to_vec()
}

fn before(text: &[u8], end: u8) -> &[u8] {
    text.split(|&byte| byte == end).next().unwrap_or_default()
}

fn turn_backslashes(path: &[u8]) -> Vec<u8> {
    path.iter().map(|&byte| if byte == b'\\' { b'/' } else { byte }).collect()
}

fn merge_slashes(path: &[u8]) -> Vec<u8> {
    let mut path = path.to_vec();
    path.dedup_by(|a, b| (*a, *b) == (b'/', b'/'));
    path
}

fn resolve_dots(path: &[u8]) -> Vec<u8> {
    let mut kept: Vec<&[u8]> = Vec::new();
    for segment in path.split(|&byte| byte == b'/').skip(1) {
        match segment {
            b"." => {}
            b".." => kept.truncate(kept.len().saturating_sub(1)),
            _ => kept.push(segment),
        }
    }
    if path.ends_with(b"/.") || path.ends_with(b"/..") {
        kept.push(b"");
    }
    [&b"/"[..], &kept.join(&b'/')].concat()
}

type PathRewrite = fn(&[u8]) -> Vec<u8>;

/// What a front end may do, and then what the server behind it may.
const STEPS: [PathRewrite; 13] = [
    drop_parameters,
    turn_backslashes,
    merge_slashes,
    resolve_dots,
    decode_within_segments,
    resolve_dots,
    decode,
    decode,
    end_at_nul,
    turn_backslashes,
    drop_parameters,
    merge_slashes,
    resolve_dots,
];
const OVERRIDE_KEY: &[u8] = b"_method";
/// The three limits bound the work of one verdict. An honest request has one or two methods.
const MAX_METHODS: usize = 4;
/// An honest path, with escapes and a doubled slash, has fewer than ten readings.
const MAX_PATHS: usize = 32;
/// Twice what common servers take in a request line.
const MAX_PATH_BYTES: usize = 16 * 1024;
