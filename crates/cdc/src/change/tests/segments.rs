//! A stream that encodes segments on other threads must give what a single thread gives.

use super::*;
use crate::change::parallel::{EncoderThreads, ParallelStep, ParallelStream, SegmentEncoder};

const FORMATS: [ChangeFormat; 3] = [
    ChangeFormat::CanalJson,
    ChangeFormat::CanalProtobuf,
    ChangeFormat::DebeziumJson,
];

struct TestEncoder {
    encoder: ChangeEncoder,
    bytes: Vec<u8>,
    /// Set if it declines some changes.
    random: Option<fastrand::Rng>,
}

impl TestEncoder {
    fn new(format: ChangeFormat, random: Option<fastrand::Rng>) -> Self {
        let options = FormatOptions {
            time_zone: jiff::tz::TimeZone::UTC,
            canal_gtids: true,
            name: "n".into(),
            debezium: Default::default(),
        };
        Self {
            encoder: ChangeEncoder::new(format, options),
            bytes: Vec::new(),
            random,
        }
    }

    fn write(&mut self, change: &Change<'_>) -> Result<(), StreamError> {
        (self.encoder).write(change, MessageMeta::default(), &mut self.bytes)
    }
}

impl SegmentEncoder for TestEncoder {
    fn begin(&mut self) {
        self.bytes.clear();
    }

    fn encode(&mut self, change: &Change<'_>) -> bool {
        self.random.as_mut().is_none_or(|it| it.u8(..10) > 0) && self.write(change).is_ok()
    }

    fn output_len(&self) -> usize {
        self.bytes.len()
    }
}

#[derive(Default)]
struct Encoded {
    bytes: Vec<u8>,
    /// After each step, the token and the length of the output.
    steps: Vec<(ResumeToken, usize)>,
    error: Option<String>,
    bytes_from_segments: usize,
}

/// With `random`, it uses segments, and now and then drains the stream or rejects a segment.
fn encode(
    log: &MemoryLog,
    (format, rules): (ChangeFormat, &ChangeRules),
    mut random: Option<&mut fastrand::Rng>,
) -> Encoded {
    let log = MemoryLog {
        files: log.files.clone(),
        schemas: SchemaHistory::default(),
        needs: format.needs(),
        ..*log
    };
    let start = ResumeToken::before(log.start(0));
    let mut stream = ParallelStream::new(log.stream(start, rules.clone()));
    if let Some(random) = &mut random {
        let threads = EncoderThreads {
            count: random.usize(..3),
            spawn: |job| drop(std::thread::spawn(job)),
        };
        let declines = random.bool().then(|| random.fork());
        let new_encoder = move || Box::new(TestEncoder::new(format, declines.clone())) as _;
        stream.set_encoders(threads, Box::new(new_encoder), crate::schema::NOW);
        stream.main().segments.backlog_min = 0;
    }
    let (mut own, mut run) = (TestEncoder::new(format, None), Encoded::default());
    let (mut file, mut scanner) = (0, log.scanner(start.at));
    let mut is_chosen = || random.as_mut().is_some_and(|it| it.u8(..8) == 0);
    let error = loop {
        run.steps.push((stream.token(), own.bytes.len()));
        match stream.advance() {
            Ok(ParallelStep::Pause) => {}
            Ok(ParallelStep::Encoded) if is_chosen() => stream.reject_encoded(),
            Ok(ParallelStep::Encoded) => {
                let encoded: &mut TestEncoder = stream.encoded();
                own.encoder.continue_after(&mut encoded.encoder);
                own.bytes.extend(&encoded.bytes);
                run.bytes_from_segments += encoded.bytes.len();
            }
            Ok(ParallelStep::Stream(StreamStep::Change)) => {
                if let Err(error) = own.write(&stream.change()) {
                    break Some(error);
                }
            }
            Ok(ParallelStep::Stream(StreamStep::Read)) if is_chosen() && stream.drain() => {}
            Ok(ParallelStep::Stream(step)) => {
                assert_ne!(step, StreamStep::Wait);
                if let StreamStep::ReadFrom(at) = step {
                    (file, scanner) = (at.file, log.scanner(at));
                }
                let is_open = (file as usize) < log.files.len();
                match is_open.then(|| log.read(&mut file, &mut scanner)).flatten() {
                    Some(batch) => {
                        let (name, entries) = (file.to_string().into(), 0..batch.entries().len());
                        stream.main().supply(file, name, batch.into(), entries);
                    }
                    None if stream.drain() => {}
                    None => break None,
                }
            }
            Err(error) => break Some(error),
        }
    };
    Encoded {
        bytes: own.bytes,
        error: error.map(|it| it.to_string()),
        ..run
    }
}

/// Returns the bytes of output in all, and those from segments.
fn compare(log: &MemoryLog, random: &mut fastrand::Rng) -> (usize, usize) {
    let skips = [&[][..], &[Skip::Update], &[Skip::Transaction, Skip::Ddl]];
    let rules = ChangeRules {
        skip: random.choice(skips).unwrap().to_vec(),
        on_unknown_table: OnUnknownTable::Number,
        ..ChangeRules::default()
    };
    let format = random.choice(FORMATS).unwrap();
    let expected = encode(log, (format, &rules), None);
    let found = encode(log, (format, &rules), Some(random));
    assert_eq!(found.error, expected.error);
    assert!(found.bytes == expected.bytes, "{format:?} differs");
    for (token, len) in found.steps {
        let before = expected.steps.iter().rfind(|(it, _)| *it <= token);
        assert_eq!(before.map(|(_, len)| *len), Some(len), "at {token:?}");
    }
    (found.bytes.len(), found.bytes_from_segments)
}

#[test]
fn recordings_give_the_same_output_and_tokens() {
    let mut random = fastrand::Rng::with_seed(2);
    for directory in [
        "types/canal-mysql-8.4",
        "types/canal-mariadb-10.11",
        "ddl/canal-mysql-5.7",
        "transactions/canal-mysql-8.4",
        "transactions/canal-mariadb-10.11",
        "hazards/debezium-mysql-5.7-savepoint",
        "hazards/canal-mysql-8.4",
    ] {
        let (mut log, mut from_segments) = (MemoryLog::recorded(directory), 0);
        for batch_len in [1, 700, 1 << 20].repeat(4) {
            log.batch_len = batch_len;
            from_segments += compare(&log, &mut random).1;
        }
        assert!(from_segments > 0, "{directory}");
    }
}

#[test]
fn a_backlog_goes_mostly_through_segments() {
    let mut random = fastrand::Rng::with_seed(3);
    let log = MemoryLog {
        files: vec![crate::sample::sample_file(1500).unwrap()],
        batch_len: 50_000,
        ..MemoryLog::recorded("types/canal-mysql-8.4")
    };
    let runs = [(); 8].map(|()| compare(&log, &mut random));
    assert!(
        runs.iter()
            .any(|(all, from_segments)| from_segments * 2 > *all)
    );
}

#[test]
fn damaged_events_give_the_same_output_and_error() {
    let mut random = fastrand::Rng::with_seed(4);
    for directory in ["types/canal-mysql-8.4", "transactions/canal-mariadb-10.11"] {
        let intact = MemoryLog::recorded(directory);
        for _ in 0..100 {
            compare(&intact.damaged(&mut random), &mut random);
        }
    }
}
