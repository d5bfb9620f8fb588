//! A response's body and trailers on their way through a filter.

use std::mem::take;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use http_body_util::BodyExt;
use hyper::HeaderMap;
use hyper::body::Frame;

use super::echoes::Echoes;
use super::mask_stream::{BodyFilter, MAX_GATHERED_BYTES};
use super::report::EchoPlace;
use crate::message::{Body, BoxError, PollFrame};

pub(super) struct FilteredBody {
    /// The host's body, until it has ended.
    host: Option<Body>,
    /// Without a filter, `input` can be sent as it is.
    filter: Option<Box<dyn BodyFilter>>,
    echoes: Rc<Echoes>,
    input: Bytes,
    /// These wait while the data before them goes out.
    trailers: Option<HeaderMap>,
    failure: Option<BoxError>,
    /// The filter has more to do, but other connections have their turn first.
    must_yield: bool,
}

impl FilteredBody {
    pub(super) fn new(host: Body, echoes: Rc<Echoes>) -> Self {
        Self {
            host: Some(host).filter(|body| !hyper::body::Body::is_end_stream(body)),
            filter: None,
            echoes,
            input: Bytes::new(),
            trailers: None,
            failure: None,
            must_yield: false,
        }
    }

    /// Reads ahead, and gives the whole body if it is short and comes within `wait`.
    pub(super) async fn gather(&mut self, wait: Duration) -> Option<Bytes> {
        let mut gathered = Vec::new();
        let read = async {
            while let Some(host) =
                self.host.as_mut().filter(|_| gathered.len() <= MAX_GATHERED_BYTES)
            {
                let frame = host.frame().await;
                gathered.extend_from_slice(&self.receive(frame));
            }
        };
        let _ = tokio::time::timeout(wait, read).await;
        self.input = gathered.into();
        (self.host.is_none() && self.failure.is_none()).then(|| self.input.clone())
    }

    /// Sends `masked` in place of the whole body that was gathered.
    pub(super) fn replaced_by(self, masked: Bytes) -> Body {
        Box::pin(Self { input: masked, ..self })
    }

    pub(super) fn through(self, filter: impl BodyFilter + 'static) -> Body {
        Box::pin(Self { filter: Some(Box::new(filter)), ..self })
    }

    /// Returns the data in a frame from the host. Any other kind of frame ends the body.
    fn receive(&mut self, frame: Option<Result<Frame<Bytes>, BoxError>>) -> Bytes {
        match frame.map(|frame| frame.map(Frame::into_data)) {
            Some(Ok(Ok(data))) => return data,
            Some(Ok(Err(frame))) => self.trailers = frame.into_trailers().ok(),
            Some(Err(failure)) => self.failure = Some(failure),
            None => {}
        }
        self.trailers.iter_mut().for_each(|it| self.echoes.mask_headers(it, EchoPlace::Trailers));
        self.host = None;
        Bytes::new()
    }

    fn has_work(&self) -> bool {
        !self.input.is_empty() || self.filter.as_ref().is_some_and(|it| it.has_backlog())
    }
}

impl hyper::body::Body for FilteredBody {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(self: Pin<&mut Self>, cx: &mut Context) -> PollFrame {
        let this = self.get_mut();
        loop {
            if take(&mut this.must_yield) {
                cx.waker().wake_by_ref();
                return Poll::Pending;
            }
            let output = if this.has_work() {
                let output = match &mut this.filter {
                    Some(filter) => filter.step(&mut this.input),
                    None => Ok(take(&mut this.input)),
                };
                this.must_yield = this.has_work();
                output
            } else if let Some(host) = &mut this.host {
                let frame = ready!(host.as_mut().poll_frame(cx));
                this.input = this.receive(frame);
                continue;
            } else if let Some(failure) = this.failure.take() {
                // What the filter still holds is not sent, since it may be most of a secret.
                this.filter = None;
                return Poll::Ready(Some(Err(failure)));
            } else if let Some(mut filter) = this.filter.take() {
                filter.end()
            } else {
                return Poll::Ready(this.trailers.take().map(|it| Ok(Frame::trailers(it))));
            };
            match output {
                Ok(data) if data.is_empty() => {}
                Ok(data) => return Poll::Ready(Some(Ok(Frame::data(data)))),
                Err(why) => {
                    this.echoes.report().withheld(&why);
                    (this.host, this.filter, this.trailers) = (None, None, None);
                    this.input.clear();
                    this.failure = Some(why.into());
                    // hyper sends what it has, the head included, only when it must wait.
                    this.must_yield = true;
                }
            }
        }
    }

    fn is_end_stream(&self) -> bool {
        self.host.is_none()
            && self.filter.is_none()
            && self.input.is_empty()
            && self.trailers.is_none()
            && self.failure.is_none()
    }
}
