import { config } from '../config.js';
import { isSameSecret } from '../secrets.js';

/** In place of a table of shops and their hashed API keys. Reads `shop:key,shop:key`. */
const shops = (config.apiKeys ? config.apiKeys.split(',') : []).map((entry) => {
  const [, id, apiKey] = /^([^:]+):(.+)$/.exec(entry.trim()) ?? [];
  if (!id || !apiKey) throw new Error('Write API_KEYS as shop:key,shop:key.');
  return { id, apiKey };
});

/** The id of the shop that owns an API key. */
export function findShop(apiKey: string | undefined): string | undefined {
  // So that the sample runs with no set-up. Leave this out of a real app.
  if (apiKey === undefined) return shops.length === 0 ? 'demo' : undefined;
  return shops.find((shop) => isSameSecret(apiKey, shop.apiKey))?.id;
}
