//! Notices the requests that the `h2` crate refuses before the proxy sees them, so that they are
//! recorded too.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::rc::Rc;

use crate::http::request_line::RequestLine;

/// The requests that a client has sent and hyper has not yet handed over. Clones share them.
#[derive(Clone, Default)]
pub(crate) struct UnservedRequests(Rc<RefCell<RequestQueue>>);

#[derive(Default)]
struct RequestQueue {
    /// These are in the order of their streams, which is the order in which hyper serves them.
    requests: VecDeque<RequestLine>,
    /// How many of them, from the front, `h2` has decoded.
    decoded: usize,
}

impl UnservedRequests {
    /// Notes that hyper has handed this request over.
    pub(crate) fn remove(&self, served: &RequestLine) {
        let RequestQueue { requests, decoded } = &mut *self.0.borrow_mut();
        if let Some(index) = requests.iter().position(|it| it == served) {
            requests.remove(index);
            *decoded -= usize::from(index < *decoded);
        }
    }

    /// Takes those that `h2` has refused. Call it when hyper has nothing more to hand over.
    pub(crate) fn take_refused(&self) -> Vec<RequestLine> {
        let RequestQueue { requests, decoded } = &mut *self.0.borrow_mut();
        requests.drain(..std::mem::take(decoded)).collect()
    }

    pub(super) fn push(&self, request: RequestLine) {
        self.0.borrow_mut().requests.push_back(request);
    }

    /// `h2` reads only when it has decoded every whole frame that it holds.
    pub(super) fn note_read(&self) {
        let RequestQueue { requests, decoded } = &mut *self.0.borrow_mut();
        *decoded = requests.len();
    }
}
