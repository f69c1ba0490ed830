//! Lists objects in pages, so that a large cluster is never in memory at once.

use std::fmt::Debug;

use kube::api::{Api, ListParams};
use serde::de::DeserializeOwned;

const PAGE: u32 = 250;

pub struct Pages<K> {
    api: Api<K>,
    next: Option<ListParams>,
}

impl<K: Clone + DeserializeOwned + Debug> Pages<K> {
    pub fn of(api: Api<K>) -> Self {
        Self { api, next: Some(ListParams::default().limit(PAGE)) }
    }

    pub async fn next(&mut self) -> kube::Result<Option<Vec<K>>> {
        let Some(params) = self.next.take() else { return Ok(None) };
        let page = self.api.list(&params).await?;
        let token = page.metadata.continue_.filter(|token| !token.is_empty());
        self.next = token.map(|token| params.continue_token(&token));
        Ok(Some(page.items))
    }
}
