//! Range, Txn and Watch as gRPC in memory, for the real client. Without quorum a request waits, as etcd's do.

use std::convert::Infallible;
use std::time::Duration;

use cairn_api::{FRAME_HEADER, frame};
use etcd_client::{Channel, Client};
use futures::stream::{self, BoxStream, StreamExt};
use http::{HeaderMap, Request, Response};
use http_body_util::{BodyExt, StreamBody};
use hyper::body::Frame;
use prost::Message;
use prost::bytes::Bytes;
use tokio::sync::watch;
use tokio::time::sleep;
use tonic::body::Body;
use tower::BoxError;
use tower::util::BoxCloneSyncService;

use super::messages::{Keys, RangeResponse, ResponseHeader, TxnRequest, TxnResponse, WatchRequest, WatchResponse};
use super::{Etcd, State};

const LATENCY: Duration = Duration::from_millis(2);

#[derive(Clone)]
pub struct Connection {
    pub etcd: Etcd,
    pub machine: u8,
    /// The revision up to which the client has been sent every key.
    pub sent: watch::Sender<i64>,
}

impl Connection {
    pub async fn into_client(self) -> Client {
        let service = tower::service_fn(move |request| self.clone().answer(request));
        Client::from_channel(Channel::Custom(BoxCloneSyncService::new(service)), None).await.unwrap()
    }

    async fn answer(self, request: Request<Body>) -> Result<Response<Body>, BoxError> {
        let (head, mut body) = request.into_parts();
        let framed = body.frame().await.unwrap()?.into_data().unwrap();
        let message = &framed[FRAME_HEADER..];
        let replies: BoxStream<Bytes> = match head.uri.path() {
            "/etcdserverpb.KV/Range" => stream::iter([self.range(Keys::decode(message)?).await]).boxed(),
            "/etcdserverpb.KV/Txn" => stream::iter([self.txn(TxnRequest::decode(message)?).await?]).boxed(),
            "/etcdserverpb.Watch/Watch" => self.watch(WatchRequest::decode(message)?.create),
            other => panic!("the double of etcd has no {other}"),
        };
        let trailers = HeaderMap::from_iter([("grpc-status".parse()?, 0.into())]);
        let frames = replies.map(Frame::data).chain(stream::iter([Frame::trailers(trailers)]));
        Ok(Response::new(Body::new(StreamBody::new(frames.map(Ok::<_, Infallible>)))))
    }

    async fn range(&self, keys: Keys) -> Bytes {
        self.until(|_| true).await;
        let kvs = self.etcd.state.borrow().contents().data.range(&keys);
        if !keys.range_end.is_empty() {
            self.sent.send_replace(self.etcd.revision());
        }
        frame(&RangeResponse { header: self.header(), kvs })
    }

    async fn txn(&self, request: TxnRequest) -> Result<Bytes, BoxError> {
        self.until(|state| state.old.is_none()).await;
        let succeeded = self.etcd.commit(request);
        if self.etcd.state.borrow().loses_reply {
            self.etcd.change(|state| state.loses_reply = false);
            self.etcd.ledger.lock().unwrap().count("replies of etcd lost");
            return Err("the connection broke".into());
        }
        Ok(frame(&TxnResponse { header: self.header(), succeeded }))
    }

    fn watch(self, keys: Keys) -> BoxStream<'static, Bytes> {
        let created = frame(&WatchResponse { header: self.header(), created: true, events: Vec::new() });
        let changes = stream::unfold((self, keys), |(connection, mut keys)| async move {
            connection.until(|state| state.contents().data.revision() >= keys.start_revision).await;
            let header = connection.header();
            let events =
                connection.etcd.state.borrow().contents().data.events(&keys, keys.start_revision).cloned().collect();
            keys.start_revision = header.revision + 1;
            connection.sent.send_replace(header.revision);
            Some((frame(&WatchResponse { header, created: false, events }), (connection, keys)))
        });
        stream::iter([created]).chain(changes).boxed()
    }

    /// Resolves once this member serves, and `is_ready` holds.
    async fn until(&self, is_ready: impl Fn(&State) -> bool) {
        sleep(LATENCY).await;
        self.etcd.state.subscribe().wait_for(|state| state.serves(self.machine) && is_ready(state)).await.unwrap();
    }

    fn header(&self) -> ResponseHeader {
        ResponseHeader { revision: self.etcd.revision() }
    }
}
