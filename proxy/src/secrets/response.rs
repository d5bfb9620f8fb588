//! Keeps a host's secrets out of its response, and chooses the filter that suits the body.

use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use hyper::body::Body as _;
use hyper::ext::ReasonPhrase;
use hyper::header::CONTENT_LENGTH;
use hyper::http::response::Parts;
use hyper::{Response, StatusCode};

use super::body::FilteredBody;
use super::coding::{self, Coding, GRPC_WEB_TEXT, content_type};
use super::echoes::Echoes;
use super::grpc::GrpcMasker;
use super::login::LoginObserver;
use super::mask::Length;
use super::mask_stream::{MAX_GATHERED_BYTES, Recompress, Uncompressed, Verify};
use super::report::{EchoPlace, Notice, Withheld};
use super::websocket::WebSocketMasker;
use crate::message::Body;

/// Keeps a host's secrets out of its response to one request.
pub(crate) struct Masker {
    pub(super) echoes: Rc<Echoes>,
    pub(super) login: LoginObserver,
}

impl Masker {
    /// Masks a response, and learns what the host issued in it. It waits for a short body, and lets
    /// any other stream.
    pub(crate) async fn response(
        self,
        response: Response<Body>,
    ) -> Result<Response<Body>, Withheld> {
        let (report, secrets) = (self.echoes.report(), &self.login.credentials().secrets);
        for secret in secrets.iter().filter(|it| self.login.has_field(&it.placeholder)) {
            let why = "a value goes only into headers, not the body";
            report.note(Notice::unfilled(&secret.name, why));
        }
        let (mut head, mut body) = response.into_parts();
        self.mask_head(&mut head);
        if !body.is_end_stream() {
            body = self.mask_body(&mut head, body).await.inspect_err(|why| report.withheld(why))?;
        }
        Ok(Response::from_parts(head, body))
    }

    /// Masks the head of a 101, and returns the masker for the WebSocket that follows it.
    pub(crate) fn upgrade(self, head: &mut Parts) -> Result<WebSocketMasker, Withheld> {
        self.mask_head(head);
        let (mask, report) = (self.echoes.mask(EchoPlace::WebSocket), self.echoes.report());
        WebSocketMasker::new(&head.headers, mask, Rc::clone(report))
            .inspect_err(|why| report.withheld(why))
    }

    fn mask_head(&self, head: &mut Parts) {
        let phrase = head.extensions.get::<ReasonPhrase>();
        let masked = phrase
            .and_then(|it| self.echoes.mask(EchoPlace::Head).changed(it.as_bytes(), Length::Free));
        if let Some(masked) = masked {
            head.extensions.remove::<ReasonPhrase>();
            if let Ok(phrase) = ReasonPhrase::try_from(masked) {
                head.extensions.insert(phrase);
            }
        }
        let original = head.headers.clone();
        self.echoes.mask_headers(&mut head.headers, EchoPlace::Head);
        self.login.learn_from_head(head, &original);
    }

    async fn mask_body(&self, head: &mut Parts, body: Body) -> Result<Body, Withheld> {
        let is_framing = |item: &String| ["chunked", "identity"].contains(&&*coding::name_of(item));
        if let Some(item) = coding::items(&head.headers, TRANSFER).find(|item| !is_framing(item)) {
            return Err(coding::unknown(TRANSFER, &item));
        }
        let coding = Coding::declared(&head.headers, "content-encoding")?;
        let (kind, declared) = (content_type(&head.headers), body.size_hint().exact());
        let (mut body, mut mask) =
            (FilteredBody::new(body, Rc::clone(&self.echoes)), self.echoes.mask(EchoPlace::Body));
        if kind.starts_with(GRPC_WEB_TEXT) {
            if GrpcMasker::new(&head.headers, mask.clone())?.are_compressed() {
                return Err(Withheld::Malformed("uncompressed gRPC-Web text"));
            }
        } else if GrpcMasker::is_type(&kind) {
            let messages = GrpcMasker::new(&head.headers, mask.clone())?;
            match (coding, messages.are_compressed()) {
                (Some(_), true) => return Err(Withheld::Malformed("gRPC")),
                (Some(_), false) => {}
                (None, are_compressed) => {
                    if are_compressed {
                        head.headers.remove(CONTENT_LENGTH);
                    }
                    return Ok(body.through(messages));
                }
            }
        }

        // Another length would spoil a binary format, and the offsets of a range.
        let is_range = head.status == StatusCode::PARTIAL_CONTENT;
        let length = if is_text(&kind) && !is_range { Length::Free } else { Length::Fixed };
        let is_short = declared.is_some_and(|bytes| bytes <= MAX_GATHERED_BYTES as u64);
        let may_change = !is_range && (length == Length::Free || coding.is_some());
        let whole = match (self.login.issues_tokens(head), is_short && may_change) {
            _ if STREAMS.contains(&kind.as_str()) => None,
            (true, _) => body.gather(TOKEN_WAIT).await,
            (false, true) => body.gather(BODY_WAIT).await,
            (false, false) => None,
        };
        if let Some(whole) = whole
            && let Some(text) = coding
                .map_or(Ok(Some(whole.clone())), |it| it.decode(whole.clone(), MAX_WHOLE_BYTES))?
        {
            let masked = mask.changed_in_slices(text.clone(), length).await;
            self.login.learn_from_body(head, &text, masked.as_ref().unwrap_or(&text));
            let Some(masked) = masked else {
                let whole = if coding.is_some() { mask.verify(whole, true)? } else { whole };
                return Ok(body.replaced_by(whole));
            };
            let masked: Bytes = coding.map_or(Ok(masked.clone()), |it| it.encode(&masked))?;
            if let Some(header) = head.headers.get_mut(CONTENT_LENGTH) {
                *header = masked.len().into();
            }
            return Ok(body.replaced_by(masked));
        }
        let is_sized = declared.is_some() || head.headers.contains_key(CONTENT_LENGTH);
        Ok(match coding {
            None => body.through(Uncompressed(mask, if is_sized { Length::Fixed } else { length })),
            Some(coding) if is_sized || is_range => body.through(Verify::new(coding, mask)),
            Some(coding) => body.through(Recompress::new(coding, Uncompressed(mask, length))),
        })
    }
}

fn is_text(content_type: &str) -> bool {
    content_type.is_empty()
        || content_type.starts_with("text/")
        || ["json", "xml", "yaml", "javascript", "urlencoded"]
            .iter()
            .any(|it| content_type.ends_with(it))
}

/// The most that a body may decompress to if it is to be masked whole, and so get a new length.
const MAX_WHOLE_BYTES: usize = 4 << 20;
const TRANSFER: &str = "transfer-encoding";
/// The head of a response with one of these content types never waits for its body.
const STREAMS: [&str; 3] = ["text/event-stream", "application/x-ndjson", "application/jsonl"];
/// How long a head waits for a short body. A slower body is streamed from then on.
const BODY_WAIT: Duration = Duration::from_millis(500);
/// The wait is longer for a token, which must be learned before the client can use it.
const TOKEN_WAIT: Duration = Duration::from_secs(2);
