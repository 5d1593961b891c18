FROM node:22-slim
WORKDIR /app
COPY . .
RUN npm ci && npm run build:apps
ENV HOST=0.0.0.0
USER node
CMD ["node", "build/sample/main.js"]
