//! Bodies on their way through. None is buffered.

use std::pin::Pin;
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use hyper::body::{self, Bytes, Frame, Incoming, SizeHint};
use hyper::header::EXPECT;
use hyper::{Request, StatusCode, Version};
use tokio::sync::Notify;

use crate::scrutiny::Running;

pub(crate) type BoxError = Box<dyn std::error::Error + Send + Sync>;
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

/// hyper tells a client "100 Continue" when its body is first asked for. So under `Expect`, that
/// waits until the origin has said so, and an origin that refuses the upload is spared it.
pub(super) struct Upload {
    body: Incoming,
    go_ahead: Option<Pin<Box<dyn Future<Output = ()> + Send>>>,
}

impl Upload {
    pub(super) fn wrap(mut request: Request<Incoming>) -> Request<Self> {
        let expects = request.version() < Version::HTTP_2 && request.headers().contains_key(EXPECT);
        let go_ahead = expects.then(|| {
            let said = Arc::new(Notify::new());
            let heard = Arc::clone(&said);
            hyper::ext::on_informational(&mut request, move |response| {
                if response.status() == StatusCode::CONTINUE {
                    said.notify_one();
                }
            });
            Box::pin(async move {
                let _ = tokio::time::timeout(CONTINUE_PATIENCE, heard.notified()).await;
            }) as _
        });
        request.map(|body| Self { body, go_ahead })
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
        Pin::new(&mut self.body).poll_frame(context)
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

/// For an origin that ignores `Expect`. Clients wait as long before they send regardless.
const CONTINUE_PATIENCE: Duration = Duration::from_secs(1);
