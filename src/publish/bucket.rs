//! `s3://` outputs: `<prefix>/<device>-<digest>/…`, copied to `<prefix>/<device>/…`.

use std::{path::Path, sync::Arc};

use object_store::{ObjectStoreExt, buffered::BufWriter, path::Path as Key};
use tokio::{fs::File, io::AsyncWriteExt};

use super::{Bundle, MODEL, unreadable};
use crate::{
    failure::{Failure, Result},
    source::{Client, Remote, s3::Bucket},
};

pub(super) async fn push(client: &Client, output: &Remote, bundles: &[Bundle]) -> Result<Vec<String>> {
    let bucket = Bucket::open(client, output)?;
    let key = |folder: &str, name: &str| bucket.prefix.clone().join(folder).join(name);
    for bundle in bundles {
        for (name, path) in bundle.members() {
            upload(&bucket, key(&bundle.version(), &name), &path).await?;
        }
    }
    for bundle in bundles {
        for (name, _) in bundle.members() {
            let (from, to) = (key(&bundle.version(), &name), key(&bundle.device, &name));
            bucket.store.copy(&from, &to).await.map_err(|cause| bucket.failed(&to, &cause))?;
        }
    }
    Ok(bundles.iter().map(|bundle| bucket.url(&key(&bundle.version(), MODEL))).collect())
}

/// Streams the file, in parts if it is large.
async fn upload(bucket: &Bucket, key: Key, path: &Path) -> Result<()> {
    let mut file = File::open(path).await.map_err(unreadable)?;
    let mut writer = BufWriter::new(Arc::new(bucket.store.clone()), key.clone()).with_max_concurrency(2);
    let written = async {
        tokio::io::copy(&mut file, &mut writer).await?;
        writer.shutdown().await
    };
    written.await.map_err(|cause| match cause.downcast::<object_store::Error>() {
        Ok(cause) => bucket.failed(&key, &cause),
        Err(cause) => Failure::network(bucket.url(&key), &cause),
    })
}
