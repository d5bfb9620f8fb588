//! Bodies on their way through. None is buffered.

use std::error::Error;
use std::pin::Pin;
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use hyper::body::{self, Bytes, Frame, Incoming, SizeHint};
use hyper::header::{EXPECT, HeaderMap};
use hyper::{Request, StatusCode, Version};
use tokio::sync::{Notify, mpsc};

use super::h1::HalfClose;
use crate::inspection::Running;

pub(crate) type BoxError = Box<dyn Error + Send + Sync>;
pub(crate) type Body = Pin<Box<dyn body::Body<Data = Bytes, Error = BoxError>>>;

/// A body of any kind. Its request stays `running`, where a change finds it, until it is dropped.
pub(super) fn boxed<B>(body: B, running: Option<Rc<Running>>) -> Body
where
    B: body::Body<Data = Bytes, Error: Into<BoxError>> + 'static,
{
    Box::pin(http_body_util::BodyExt::map_err(body, move |error| {
        let _held = &running;
        error.into()
    }))
}

/// An error and all that led to it, including what an I/O error wraps.
pub(crate) fn causes<'a>(
    error: &'a (dyn Error + 'static),
) -> impl Iterator<Item = &'a (dyn Error + 'static)> {
    std::iter::successors(Some(error), |&error| match error.downcast_ref::<std::io::Error>() {
        Some(error) => error.get_ref().map(|inner| inner as _),
        None => error.source(),
    })
}

/// The body of a client's request.
pub(crate) struct Upload {
    /// Until it is dropped.
    body: Option<Incoming>,
    go_ahead: Option<Pin<Box<dyn Future<Output = ()> + Send>>>,
    /// Where the origin's interim responses go, if the client can take them.
    interim: Option<mpsc::Sender<Bytes>>,
    half_close: Option<HalfClose>,
    /// Where the body goes if it is dropped before its end.
    unfinished: Option<mpsc::UnboundedSender<Incoming>>,
}

impl Upload {
    pub(super) fn of_http1(
        body: Incoming,
        interim: Option<mpsc::Sender<Bytes>>,
        half_close: Option<HalfClose>,
    ) -> Self {
        Self { body: Some(body), go_ahead: None, interim, half_close, unfinished: None }
    }

    pub(crate) fn of_http2(body: Incoming, unfinished: mpsc::UnboundedSender<Incoming>) -> Self {
        let unfinished = Some(unfinished);
        Self { body: Some(body), go_ahead: None, interim: None, half_close: None, unfinished }
    }

    /// Passes the origin's interim responses on to an HTTP/1.1 client, bare unless `with_headers`.
    ///
    /// hyper itself tells a client "100 Continue" when its body is first asked for. So under
    /// `Expect`, that waits until the origin has said so, and an origin that refuses the upload is
    /// spared it.
    pub(super) fn relay_interim(request: &mut Request<Self>, with_headers: bool) {
        let expects = request.version() < Version::HTTP_2 && request.headers().contains_key(EXPECT);
        let (upload, said) = (request.body_mut(), expects.then(|| Arc::new(Notify::new())));
        upload.go_ahead = said.clone().map(|said| {
            Box::pin(async move {
                let _ = tokio::time::timeout(CONTINUE_PATIENCE, said.notified()).await;
            }) as _
        });
        let interim = upload.interim.take();
        hyper::ext::on_informational(request, move |response| match (&said, &interim) {
            (Some(said), _) if response.status() == StatusCode::CONTINUE => said.notify_one(),
            (_, Some(interim)) => {
                let headers = with_headers.then(|| response.headers());
                let _ = interim.try_send(interim_head(response.status(), headers));
            }
            (_, None) => {}
        });
    }
}

impl body::Body for Upload {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context,
    ) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        if let Some(go_ahead) = &mut self.go_ahead {
            ready!(go_ahead.as_mut().poll(context));
            self.go_ahead = None;
        }
        self.body.as_mut().map_or(Poll::Ready(None), |body| Pin::new(body).poll_frame(context))
    }

    fn is_end_stream(&self) -> bool {
        self.body.as_ref().is_none_or(Incoming::is_end_stream)
    }

    /// An exact size of zero would have hyper add a `Content-Length` that the client did not send.
    fn size_hint(&self) -> SizeHint {
        self.body
            .as_ref()
            .filter(|body| !body.is_end_stream())
            .map(Incoming::size_hint)
            .unwrap_or_default()
    }
}

impl Drop for Upload {
    fn drop(&mut self) {
        self.half_close.iter().for_each(HalfClose::upload_ended);
        let rest = self.body.take().filter(|body| !body::Body::is_end_stream(body));
        if let Some((unfinished, rest)) = self.unfinished.as_ref().zip(rest) {
            // This fails only while the connection is being dropped.
            let _ = unfinished.send(rest);
        }
    }
}

fn interim_head(status: StatusCode, headers: Option<&HeaderMap>) -> Bytes {
    let reason = status.canonical_reason().unwrap_or_default();
    let mut head = format!("HTTP/1.1 {} {reason}\r\n", status.as_u16()).into_bytes();
    for (name, value) in headers.into_iter().flatten() {
        head.extend([name.as_str().as_bytes(), b": ", value.as_bytes(), b"\r\n"].concat());
    }
    head.extend(b"\r\n");
    head.into()
}

/// For an origin that ignores `Expect`. Clients wait as long before they send regardless.
const CONTINUE_PATIENCE: Duration = Duration::from_secs(1);
