//! Reports a refused push as a git server would, so that git prints the reason beside each ref.

use http_body_util::Full;
use hyper::body::Bytes;
use hyper::header::{CACHE_CONTROL, CONTENT_TYPE, HeaderValue, X_CONTENT_TYPE_OPTIONS};
use hyper::{Response, StatusCode};

use super::commands::CommandList;

/// Builds the response. `objections` has an entry for each command. git drops the body of any status
/// but 200 here, so only a client that asked for no report and no side band gets a 403.
pub(super) fn refusal(
    commands: &CommandList,
    objections: &[Option<&str>],
    detail: &str,
    advice: &str,
) -> Response<Full<Bytes>> {
    let message = format!("outgate: denied the push: {detail}{advice}\n");
    let report = (commands.wants_report && commands.is_complete).then(|| {
        let has_culprit = objections.iter().any(Option::is_some);
        let otherwise = if has_culprit { "another ref of this push is refused" } else { detail };
        let refs = commands.list.iter().zip(objections).map(|(command, why)| {
            packet(
                format!("ng {} outgate: {}\n", command.name, why.unwrap_or(otherwise)).as_bytes(),
            )
        });
        [packet(b"unpack ok\n"), refs.flatten().collect(), FLUSH.into()].concat()
    });
    let (status, kind, body) = match (report, commands.wants_bands) {
        (Some(report), true) => {
            let bands = [band(PROGRESS, message.as_bytes()), band(DATA, &report), FLUSH.into()];
            (StatusCode::OK, RESULT, bands.concat())
        }
        (Some(report), false) => (StatusCode::OK, RESULT, report),
        (None, true) => (StatusCode::OK, RESULT, band(FATAL, message.as_bytes())),
        (None, false) => (StatusCode::FORBIDDEN, "text/plain; charset=utf-8", message.into()),
    };
    let mut response = Response::new(Full::from(body));
    *response.status_mut() = status;
    let headers =
        [(CONTENT_TYPE, kind), (CACHE_CONTROL, "no-store"), (X_CONTENT_TYPE_OPTIONS, "nosniff")];
    response.headers_mut().extend(headers.map(|(name, it)| (name, HeaderValue::from_static(it))));
    response
}

pub(super) fn packet(payload: &[u8]) -> Vec<u8> {
    [format!("{:04x}", payload.len() + 4).as_bytes(), payload].concat()
}

fn band(number: u8, bytes: &[u8]) -> Vec<u8> {
    bytes.chunks(MAX_BAND_BYTES).flat_map(|chunk| packet(&[&[number], chunk].concat())).collect()
}

const RESULT: &str = "application/x-git-receive-pack-result";
const FLUSH: &[u8] = b"0000";
const DATA: u8 = 1;
const PROGRESS: u8 = 2;
const FATAL: u8 = 3;
/// This is the longest packet, less its length prefix and its band number.
const MAX_BAND_BYTES: usize = 65515;
