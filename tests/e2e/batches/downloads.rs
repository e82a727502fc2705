//! Downloads of results: their file names, and the threads that stalled ones use.

use super::*;
use crate::support::backends::BackendKind;
use crate::support::{ADMIN, get_token};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpSocket;

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn download_is_named_after_its_batch() {
    let harness = Harness::start_processes(BackendKind::Embedded, &build_config(""), send_one_mail).await;
    let api = harness.create_client(ADMIN);
    let names = [
        ("filename=monday.XLSX", r#"attachment; filename="monday-results.csv"; filename*=UTF-8''monday-results.csv"#),
        (
            "name=../Zo%C3%AB%22%0D%0A",
            r#"attachment; filename="Zo_-results.csv"; filename*=UTF-8''Zo%C3%AB-results.csv"#,
        ),
    ];
    for (query, expected) in names {
        let batch = upload_file(&api, &format!("again=true&{query}"), build_csv([1])).await;
        let response = api.get(&format!("/v1/batches/{}/results?format=csv", batch.id)).await.assert_success();
        assert_eq!(response.headers["content-disposition"], expected);
    }
}

#[cfg(target_os = "linux")]
#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn stalled_downloads_hold_no_thread() {
    const DOWNLOAD_COUNT: usize = 24;

    let harness = Harness::start_processes(BackendKind::Embedded, &build_config(""), send_one_mail).await;
    let api = harness.create_client(ADMIN);
    // 12 MB of results, which is more than the socket buffers of a connection hold.
    let padding = "x".repeat(2000);
    let file = (0..6000).fold("id,body,padding\n".to_owned(), |file, id| file + &format!("{id},Hello,{padding}\n"));
    let batch = upload_file(&api, "limit=1", file).await;
    let thread_directory = format!("/proc/{}/task", harness.get_server().get_pid().unwrap().as_raw_nonzero());
    let count_threads = || std::fs::read_dir(&thread_directory).unwrap().count();
    let initial_thread_count = count_threads();
    let request = format!(
        "GET /v1/batches/{}/results?format=csv HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {}\r\n\r\n",
        batch.id,
        get_token(ADMIN)
    );
    let mut connections = Vec::new();
    for _ in 0..DOWNLOAD_COUNT {
        let socket = TcpSocket::new_v4().unwrap();
        socket.set_recv_buffer_size(1024).unwrap();
        let mut connection = socket.connect(harness.get_server().address).await.unwrap();
        connection.write_all(request.as_bytes()).await.unwrap();
        connections.push(connection);
    }
    for connection in &mut connections {
        let mut status_line = [0; 12];
        connection.read_exact(&mut status_line).await.unwrap();
        assert_eq!(&status_line, b"HTTP/1.1 200");
    }
    // A blocking thread exits after it has been idle for 10 seconds.
    wait_until("the downloads to release their threads", async || {
        let thread_count = count_threads();
        if thread_count < initial_thread_count + DOWNLOAD_COUNT / 2 { Ok(()) } else { Err(thread_count) }
    })
    .await;
    wait_for_completion(&api, upload_file(&api, "", build_csv([1])).await.id).await;
}
