//! Who is in the cluster: records in etcd, admission and watches.
