import { createApp } from './app.js';

const app = await createApp();
await app.listen(process.env.PORT ?? 3000, process.env.HOST ?? '127.0.0.1');
console.log(`Try this twice:
  curl -i ${await app.getUrl()}/orders -H 'Idempotency-Key: order-1' -d item=book`);
