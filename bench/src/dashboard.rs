//! The dashboard's pages, on the current contents of the store.

use crate::deployment::{Deployment, TOKEN};
use crate::throughput::{compare_with_baseline, run_support_batch};
use crate::{Result, compute_median, print_row};
use futures_util::future::try_join_all;
use serde_json::json;
use std::time::{Duration, Instant};

const TAB_COUNT: u32 = 50;
/// The shortest time between two refreshes of a page.
const REFRESH_INTERVAL: Duration = Duration::from_secs(2);

pub async fn measure_pages(deployment: &Deployment<'_>) -> Result<()> {
    let sign_in = deployment.http.post(format!("{}/sign-in", deployment.url)).header("turno-dashboard", "1");
    let signed_in = sign_in.json(&json!({"token": TOKEN})).send().await?.error_for_status()?;
    let cookie =
        signed_in.headers().get("set-cookie").ok_or("no cookie")?.to_str()?.split(';').next().unwrap_or_default();
    let time_page = async |path: &str| -> Result<f64> {
        let started_at = Instant::now();
        let request = deployment.http.get(format!("{}{path}", deployment.url));
        request.header("cookie", cookie).send().await?.error_for_status()?.bytes().await?;
        Ok(started_at.elapsed().as_secs_f64() * 1e3)
    };
    let get_newest_id = async |list: &str| -> Result<String> {
        let page = deployment.get_json(&format!("/v1/{list}?limit=1")).await?;
        Ok(page["items"][0]["id"].as_str().ok_or("the list is empty")?.into())
    };
    let fixed = [
        "/",
        "/inbox",
        "/inbox?tool=send_email",
        "/tasks",
        "/tasks?state=completed",
        "/tasks?state=waiting&tool=send_email",
        "/calls",
        "/batches",
    ];
    let mut pages = fixed.map(String::from).to_vec();
    for (list, page) in [("approvals", "inbox"), ("tasks", "tasks"), ("batches", "batches")] {
        pages.push(format!("/{page}/{}", get_newest_id(list).await?));
    }

    let mut times = Vec::new();
    for page in &pages {
        let mut samples = Vec::new();
        for _ in 0..9 {
            samples.push(time_page(page).await?);
        }
        times.push((compute_median(samples), page));
    }
    let (slowest, page) = times.iter().max_by(|a, b| a.0.total_cmp(&b.0)).ok_or("no pages")?;
    let median_ms = compute_median(times.iter().map(|(time, _)| *time).collect());
    print_row(
        "The dashboard's pages on that store",
        format!("{median_ms:.1} ms; the slowest, `{page}`, {slowest:.0} ms"),
    );

    let tab = async |tab: u32| -> Result<()> {
        tokio::time::sleep(REFRESH_INTERVAL * tab / TAB_COUNT).await;
        loop {
            time_page(&pages[tab as usize % pages.len()]).await?;
            tokio::time::sleep(REFRESH_INTERVAL).await;
        }
    };
    let run_with_open_tabs = async || {
        tokio::select! {
            run = run_support_batch(deployment, json!({})) => run,
            tabs = try_join_all((0..TAB_COUNT).map(tab)) => Err(tabs.expect_err("a tab stays open")),
        }
    };
    print_row(
        format!("The support task with {TAB_COUNT} tabs open"),
        compare_with_baseline(deployment, run_with_open_tabs).await?,
    );
    Ok(())
}
