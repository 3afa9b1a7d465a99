// Uses the example page as a customer would. The model's side of this is in test_web_page.py.
import assert from "node:assert/strict";
import { chromium } from "playwright-core";
import { HERE, open } from "./shop.mjs";

const browser = await chromium.launch({
  executablePath: process.env.CHROMIUM,
  args: [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
  ],
});
try {
  const page = await browser.newPage({
    viewport: { width: 720, height: 470 },
    timezoneId: "Europe/Oslo",
  });
  const errors = [];
  page.on("pageerror", (error) => errors.push(error));
  const button = (name) => page.getByRole("button", { name });
  const sees = (text) => page.getByText(text, { exact: true }).waitFor();
  const shown = () => page.locator("article").allInnerTexts();
  async function send(text) {
    await page.getByLabel("Message").fill(text);
    await button("Send").click();
  }
  await page.goto(HERE);

  await send("The teapot in order 7 arrived broken.");
  await button("Approve").waitFor();
  await button("Regenerate").waitFor();
  await page.screenshot({ path: process.env.SCREENSHOT });
  await page.reload();
  await button("Approve").click();

  await sees("I have refunded");
  await page.reload();
  await sees("I have refunded");
  open("rest");
  await sees("I have refunded $24.00.");

  await send("<img src=x onerror=alert(1)> When will it arrive?");
  await sees("Europe/Oslo");
  await sees("By noon, unless");
  await button("Stop").click();
  await button("Regenerate").waitFor();

  const before = await shown();
  await page.reload();
  await sees("By noon, unless");
  await button("Regenerate").waitFor();
  assert.deepEqual(await shown(), before);
  assert.deepEqual([before.length, await page.locator("img").count(), errors], [4, 0, []]);

  await page.goto(`${HERE}/?again#~not-an-id`);
  await page.getByRole("alert").getByText(/^The id of a chat has/).waitFor();
} finally {
  await browser.close();
}
