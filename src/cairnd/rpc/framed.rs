//! Replies for the streams that every member holds open. They go around tonic's encoder, which would encode an event
//! again for each stream, and keep for each a buffer as large as its largest message.

use std::convert::Infallible;
use std::sync::{Arc, Mutex};

use cairn_api::Frames;
use futures::stream::{self, StreamExt};
use http::HeaderMap;
use http_body_util::StreamBody;
use hyper::body::{Bytes, Frame};
use tonic::body::Body;
use tonic::{Response, Status};

/// What tonic is given in place of the messages.
pub type Stream<T> = stream::Empty<Result<T, Status>>;

/// An extension must be `Clone` and `Sync`.
#[derive(Clone)]
struct Attached(Arc<Mutex<Option<Frames>>>);

pub fn reply<T>(frames: Frames) -> Response<Stream<T>> {
    let mut response = Response::new(stream::empty());
    response.extensions_mut().insert(Attached(Arc::new(Mutex::new(Some(frames)))));
    response
}

/// Gives a response that came from [`reply`] its body.
pub fn fill(mut response: http::Response<Body>) -> http::Response<Body> {
    if let Some(Attached(attached)) = response.extensions_mut().remove::<Attached>()
        && let Some(frames) = attached.lock().ok().and_then(|mut frames| frames.take())
    {
        *response.body_mut() = Body::new(StreamBody::new(stream::unfold(Some(frames), next)));
    }
    response
}

/// The first error ends the stream, and becomes its status.
async fn next(frames: Option<Frames>) -> Option<(Result<Frame<Bytes>, Infallible>, Option<Frames>)> {
    let mut frames = frames?;
    let status = match frames.next().await {
        Some(Ok(frame)) => return Some((Ok(Frame::data(frame)), Some(frames))),
        Some(Err(status)) => status,
        None => Status::ok(""),
    };
    let mut trailers = HeaderMap::new();
    // A client takes a stream that ends without a status for broken.
    status.add_header(&mut trailers).ok()?;
    Some((Ok(Frame::trailers(trailers)), None))
}
