//! Scanning, CRC and filtering, beside the `mysql_common` crate's framing alone.
//!
//! `BINRELAY_BENCH_BINLOG` names the file, as `perf/run` does; the default is the sample source.

use binrelay::measured::{ScanAndFilter, sample_file};
use bytes::Bytes;
use criterion::{Criterion, SamplingMode, Throughput, criterion_group, criterion_main};
use mysql_common::binlog::BinlogFile;
use mysql_common::binlog::consts::BinlogVersion;

/// What the relay reads at a time.
const BATCH_LEN: usize = 256 << 10;

fn frame_with_peer(file: &[u8]) -> usize {
    let events = BinlogFile::new(BinlogVersion::Version4, file).unwrap();
    events.fold(0, |count, event| {
        std::hint::black_box(event.unwrap());
        count + 1
    })
}

fn scan(criterion: &mut Criterion) {
    let file = match std::env::var_os("BINRELAY_BENCH_BINLOG") {
        Some(path) => Bytes::from(std::fs::read(path).unwrap()),
        None => sample_file(100_000).unwrap(),
    };
    // About half of the tables of either load pass.
    let mut ours = ScanAndFilter::new(
        file.clone(),
        r"sbtest\..*, shop\..*",
        r".*[02468], .*\.audit",
    )
    .unwrap();
    let counts = ours.run(BATCH_LEN).unwrap();
    assert_eq!(counts.events, frame_with_peer(&file));
    assert!(counts.events_sent < counts.events);

    let mut group = criterion.benchmark_group("scan");
    group.throughput(Throughput::Bytes(file.len() as u64));
    group.sampling_mode(SamplingMode::Flat).sample_size(20);
    group.bench_function("binrelay", |bencher| {
        bencher.iter(|| ours.run(BATCH_LEN).unwrap())
    });
    group.bench_function("mysql_common", |bencher| {
        bencher.iter(|| frame_with_peer(&file))
    });
    group.finish();
}

criterion_group!(benches, scan);
criterion_main!(benches);
