//! Lists, follows and changes objects of any kind.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::sync::Arc;

use anyhow::Result;
use futures::StreamExt;
use futures::future::BoxFuture;
use http::Method;
use kube::api::{Api, ListParams};
use kube::runtime::WatchStreamExt;
use kube::runtime::watcher::{self, Event};
use kube::{Client, Resource, ResourceExt};
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::sync::watch;

const PAGE: u32 = 250;

/// Succeeds only while this process may act for the cluster. It is asked before each write.
pub type Fence = Arc<dyn Fn() -> BoxFuture<'static, Result<()>> + Send + Sync>;

/// Something of each object of a kind, by name. It is filled only once it is whole.
pub type Mirror<T> = watch::Sender<Option<BTreeMap<String, T>>>;

/// A type that kube can list and watch.
pub trait Listable: Resource<DynamicType = ()> + Clone + DeserializeOwned + Debug + Send + 'static {}
impl<K: Resource<DynamicType = ()> + Clone + DeserializeOwned + Debug + Send + 'static> Listable for K {}

/// Has kube list and watch a type with a field `metadata` in the place of the kind `$whole`.
macro_rules! stands_for {
    ($name:ident<$kind:ident: $bound:ident>, $whole:ty) => {
        impl<$kind: $bound> k8s_openapi::Resource for $name<$kind> {
            const API_VERSION: &'static str = <$whole>::API_VERSION;
            const GROUP: &'static str = <$whole>::GROUP;
            const KIND: &'static str = <$whole>::KIND;
            const VERSION: &'static str = <$whole>::VERSION;
            const URL_PATH_SEGMENT: &'static str = <$whole>::URL_PATH_SEGMENT;
            type Scope = <$whole as k8s_openapi::Resource>::Scope;
        }

        impl<$kind: $bound> k8s_openapi::Metadata for $name<$kind> {
            type Ty = kube::api::ObjectMeta;

            fn metadata(&self) -> &Self::Ty {
                &self.metadata
            }

            fn metadata_mut(&mut self) -> &mut Self::Ty {
                &mut self.metadata
            }
        }
    };
}
pub(crate) use stands_for;

/// Collects what `keep` makes of each object. They come in pages, so that a large cluster is never in memory at once.
pub async fn list<K: Listable, T, C: Default + Extend<T>>(client: &Client, keep: impl Fn(K) -> Option<T>) -> Result<C> {
    let (mut kept, mut params) = (C::default(), ListParams::default().limit(PAGE));
    loop {
        let page = Api::<K>::all(client.clone()).list(&params).await?;
        kept.extend(page.items.into_iter().filter_map(&keep));
        params.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
        if params.continue_token.is_none() {
            return Ok(kept);
        }
    }
}

/// Applies each event of a kind to `state`, until it is dropped.
pub async fn follow<K: Listable, S>(
    client: &Client,
    state: &watch::Sender<S>,
    mut apply: impl FnMut(Event<K>, &mut S),
) {
    let mut events = watcher::watcher(Api::all(client.clone()), watcher::Config::default()).default_backoff().boxed();
    while let Some(event) = events.next().await {
        match event {
            Ok(event) => state.send_modify(|state| apply(event, state)),
            Err(error) => tracing::debug!("watching each {}: {error}", K::kind(&())),
        }
    }
}

/// Keeps `mirror` current until it is dropped.
pub async fn mirror<K: Listable, T>(client: &Client, mirror: &Mirror<T>, keep: fn(K) -> T) {
    let mut listed = BTreeMap::new();
    let apply = |event: Event<K>, whole: &mut Option<BTreeMap<String, T>>| match (event, whole) {
        (Event::Init, _) => listed.clear(),
        (Event::InitApply(object), _) => drop(listed.insert(object.name_any(), keep(object))),
        (Event::InitDone, whole) => *whole = Some(std::mem::take(&mut listed)),
        (Event::Apply(object), Some(whole)) => drop(whole.insert(object.name_any(), keep(object))),
        (Event::Delete(object), Some(whole)) => drop(whole.remove(&object.name_any())),
        (_, None) => {}
    };
    follow(client, mirror, apply).await;
}

/// Asks the fence, and sends a change. One to an object that has gone or changed is dropped: the watch brings that.
///
/// A patch is a merge patch, or a list of the steps of a JSON patch.
pub async fn change(client: &Client, fence: &Fence, method: Method, path: &str, body: Value) -> Result<Option<Value>> {
    let kind = match method {
        Method::PATCH if body.is_array() => "application/json-patch+json",
        Method::PATCH => "application/merge-patch+json",
        _ => "application/json",
    };
    let request = http::Request::builder().method(method).uri(path).header("content-type", kind);
    let request = request.body(serde_json::to_vec(&body)?)?;
    fence().await?;
    match client.request_text(request).await {
        Err(kube::Error::Api(status)) if [404, 409].contains(&status.code) => Ok(None),
        other => Ok(Some(serde_json::from_str(&other?)?)),
    }
}

/// Null where there is nothing.
pub async fn get(client: &Client, path: &str) -> kube::Result<Value> {
    let request = http::Request::get(path).body(Vec::new()).map_err(kube::Error::HttpError)?;
    let text = found(client.request_text(request).await)?;
    serde_json::from_str(text.as_deref().unwrap_or("null")).map_err(kube::Error::SerdeError)
}

pub fn found<T>(result: kube::Result<T>) -> kube::Result<Option<T>> {
    match result {
        Err(kube::Error::Api(status)) if status.is_not_found() => Ok(None),
        other => other.map(Some),
    }
}
